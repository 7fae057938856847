"""The router's path for one inference request: placement, attempts and failover."""
