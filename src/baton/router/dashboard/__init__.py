"""The page at the router's `/`, and the data that it shows."""
