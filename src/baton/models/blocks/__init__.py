"""The parts of a layer. Each holds its weights, reads its own settings, and calls ops."""
