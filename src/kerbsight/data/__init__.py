"""Datasets: reading, validation, splits and training batches."""
