"""ONNX export, INT8 quantization and parity checks."""
