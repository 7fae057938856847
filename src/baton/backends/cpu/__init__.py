"""The native CPU backend: a model's ops are recorded once in Python, and the kernels in csrc/ replay them."""
