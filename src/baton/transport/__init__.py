"""Moving bytes between two workers' memory. Nothing here knows of models, tokens or pages."""
