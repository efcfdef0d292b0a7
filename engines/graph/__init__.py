"""Writing ONNX: a builder, layers, and blocks made of layers."""
