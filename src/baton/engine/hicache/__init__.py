"""The hierarchical cache: copying pages between the KV pool, host memory and storage."""
