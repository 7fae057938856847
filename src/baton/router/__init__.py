"""The router: the one address that clients see. It picks workers for each request and proxies their output."""
