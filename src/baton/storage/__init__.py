"""Tiers beyond the KV pool. They hold bytes under keys, and know nothing of models or prefixes."""
