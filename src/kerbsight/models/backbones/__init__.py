"""Pretrained feature extractors and their channel pruning."""
