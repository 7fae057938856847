"""The loop that feeds the core and carries out its effects, and the worker built around it."""
