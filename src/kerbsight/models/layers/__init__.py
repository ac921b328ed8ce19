"""Network layers that several models use."""
