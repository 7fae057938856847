"""The engine's decisions, free of I/O, clocks and tensors: events come in, plans and effects go out."""
