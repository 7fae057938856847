"""Admin routes that change every worker, and the reconciler that repeats them on one that has missed them."""
