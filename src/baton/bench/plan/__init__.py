"""`baton plan`: measure what steps cost, then replay a trace through real cores on a fake clock."""
