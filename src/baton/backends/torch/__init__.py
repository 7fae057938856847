"""Each op in plain PyTorch, which is the reference for every kernel. With Triton and graphs it is the GPU path."""
