"""The neural networks: their weights, ONNX graphs, inference sessions and training."""
