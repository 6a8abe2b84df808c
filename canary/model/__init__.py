"""The data that all other parts share: calls, events, observations and findings."""
