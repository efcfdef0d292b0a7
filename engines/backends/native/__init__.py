"""Optional kernels in C for x86-64, which take the place of ONNX Runtime's when an int8 graph is loaded."""
