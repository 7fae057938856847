"""The hierarchical cache's storage backends. They hold bytes under keys, and know nothing of models or prefixes."""
