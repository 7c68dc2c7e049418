"""Conversion of image towers to ONNX graphs: tracing, int8 quantization and token merging."""
