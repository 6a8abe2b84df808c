"""The record of a run: its events, its file, and what can be read from it."""
