"""Hyperparameter optimization of detectors."""
