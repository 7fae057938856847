"""Runs a file in the format of OpenAI's Batch API, with no server."""
