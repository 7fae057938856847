"""`baton.Engine`: SGLang's native API and the admin routes, as Python methods."""
