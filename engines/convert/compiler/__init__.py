"""What NVIDIA's compiler makes of a bundle's graphs. TensorRT-RTX builds without a GPU, and lists its kernels."""
