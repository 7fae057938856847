"""`baton.Engine`: the native dialect and the admin routes, as Python methods."""
