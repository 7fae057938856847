"""The native backend: a model is recorded once in Python and replayed by the kernels in csrc/."""
