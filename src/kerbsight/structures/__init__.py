"""Boxes, samples, detections and class maps."""
