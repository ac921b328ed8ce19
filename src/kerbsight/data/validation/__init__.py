"""Dataset statistics, duplicate detection and leakage checks."""
