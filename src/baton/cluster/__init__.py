"""Launches and supervises the workers of a deployment, on one host or on Ray."""
