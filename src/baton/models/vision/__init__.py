"""The vision encoder, and how an image is tiled for it."""
