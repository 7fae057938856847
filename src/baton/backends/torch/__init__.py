"""The reference backend: each op in plain float32 PyTorch."""
