"""One request's way through the router: placement, attempts and failover."""
