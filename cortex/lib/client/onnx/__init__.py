"""ONNX Runtime as a client."""
