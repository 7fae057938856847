"""Triton kernels on Baton's page layout. Each file holds a family of kernels and the functions that launch them.

A launch depends only on shapes and on the batch's host integers, so a CUDA graph can replay it. Inputs are matrices
whose columns are adjacent, with any stride between rows. Sums are taken in float32.

Triton compiles a kernel anew for each divisibility of an integer, so counts that vary by step are `do_not_specialize`.
"""
