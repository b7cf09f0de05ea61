"""Writes a converted model for other runtimes: ONNX, int8, LiteRT, and its inputs as arrays."""
