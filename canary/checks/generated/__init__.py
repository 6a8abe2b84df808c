"""Traffic that is generated from factors, and the shrinking of what it finds."""
