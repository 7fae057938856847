"""Prefill-decode disaggregation: finding a peer, linking to it, and moving KV pages."""
