"""One use case per module: train, tune, evaluate, export, detect and the other commands."""
