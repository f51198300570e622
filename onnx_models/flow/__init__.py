"""Optical flow between two frames: dense inverse search and ONNX models."""
