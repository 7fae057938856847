"""A worker's front ends. Each API turns a request body into the engine's choices, and those into its reply."""
