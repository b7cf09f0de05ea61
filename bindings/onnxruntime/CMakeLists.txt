# The custom operator for ONNX Runtime.
