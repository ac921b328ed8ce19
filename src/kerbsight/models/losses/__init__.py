"""Loss functions that several models use."""
