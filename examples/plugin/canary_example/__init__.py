"""One check and one dialect for canary."""
