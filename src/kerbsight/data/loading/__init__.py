"""Training images, augmentation, samplers and batches."""
