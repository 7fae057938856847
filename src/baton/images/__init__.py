"""From an image file's bytes to the tiles that a vision encoder reads."""
