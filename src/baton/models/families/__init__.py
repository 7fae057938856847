"""One file for each architecture: which blocks it has, and what its config leaves unsaid."""
