"""Explores combinations of conditions with generated traffic, and follows up what it shows."""
