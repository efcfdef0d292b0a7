"""Writing ONNX graphs, and checking and rewriting them. Nothing here knows a model."""
