"""TensorRT and TensorRT-RTX: building engines, caching them, and running them on the CUDA backend's device."""
