"""Architectures, made of shared blocks, and the reading of checkpoints."""
