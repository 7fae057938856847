"""Measuring any OpenAI-compatible server."""
