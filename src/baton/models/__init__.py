"""Architectures, one file each, and the reading of checkpoints."""
