"""SAM 2.1 as ONNX graphs."""
