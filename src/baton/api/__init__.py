"""A worker's front ends. Each dialect turns a body into the engine's choices, and choices into its reply."""
