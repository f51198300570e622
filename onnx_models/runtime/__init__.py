"""Weights, graph construction and ONNX Runtime sessions."""
