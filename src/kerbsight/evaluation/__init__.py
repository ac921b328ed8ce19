"""Detection metrics, error analysis and operating points."""
