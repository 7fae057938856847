"""The I/O around the pure core: the engine loop, and the worker that is built on it."""
