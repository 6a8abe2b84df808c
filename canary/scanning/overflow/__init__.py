"""Prompts near and over the engine's limits. It is a search, so it takes several steps."""
