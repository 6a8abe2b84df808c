"""Says what a history means. It names no check, code or dialect."""
