"""KV transfer backends, which move bytes between two workers' memory. They know nothing of models or pages."""
