"""Routes that change or inspect the running model."""
