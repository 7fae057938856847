"""Large allocations, and the KV pool as transports and cache tiers see it."""
