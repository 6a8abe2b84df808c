"""The check of the objects that a server stores for its tenants."""
