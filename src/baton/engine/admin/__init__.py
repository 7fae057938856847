"""Changes to a running worker: weights, LoRA adapters, released memory and profiles."""
