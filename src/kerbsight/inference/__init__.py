"""Running a trained model on images and video. Only the PyTorch backend imports torch."""
