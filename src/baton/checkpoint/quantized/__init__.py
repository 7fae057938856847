"""Quantized safetensors checkpoints: one module for each `quant_method`."""
