"""What routers and workers share of HTTP: routes, access rules, request bodies, streams and sessions."""
