"""Chooses the backend, precisions, parallel sizes and KV pool size from the flags and the machine."""
