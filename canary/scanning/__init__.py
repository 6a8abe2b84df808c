"""Plans a scan and carries it out: the steps, the live lab and its guards, and `verify`."""
