"""The vision encoders, and how an image is scaled and tiled for them."""
