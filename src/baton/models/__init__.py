"""Model architectures, composed of shared blocks and written against the ops that every backend implements."""
