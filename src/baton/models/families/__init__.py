"""One file per model family: the blocks it is made of, and the defaults of its config."""
