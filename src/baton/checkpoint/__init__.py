"""A model's files: the hub, safetensors, tensor names and LoRA adapters."""
