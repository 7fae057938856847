"""From flags and the machine to a backend, precisions, parallel sizes and a KV pool."""
