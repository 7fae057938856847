"""The PyTorch backend: a reference for every op, and the GPU path with Triton kernels and CUDA graphs."""
