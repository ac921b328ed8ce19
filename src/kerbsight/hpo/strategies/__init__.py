"""Search strategies, which propose the next trial task."""
