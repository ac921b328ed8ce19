"""Hyperparameter optimization of any objective, independent of detectors."""
