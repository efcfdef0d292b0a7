"""A TensorRT plan or an ONNX file that a user already has, made into a bundle by a short manifest."""
