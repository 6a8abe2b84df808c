"""A sweep: many models scanned by one command, side by side and under one budget."""
