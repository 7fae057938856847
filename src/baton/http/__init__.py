"""The HTTP code that routers and workers share: routes, access control, request bodies, streams and sessions."""
