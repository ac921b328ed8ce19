"""The runtimes that execute a model: ONNX Runtime, OpenVINO and PyTorch."""
