"""G-YOLO and its YOLOv5s-style baseline."""
