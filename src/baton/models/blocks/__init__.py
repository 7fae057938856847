"""The parts of a layer. Each block names its weights, reads its own settings and calls ops.

A block's `part` method returns the slice of it that one tensor-parallel rank computes.
"""
