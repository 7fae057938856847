"""Image input: decoding and tiling files for a vision encoder, in resource-limited subprocesses."""
