"""Canaries, and prompts of an exact length that hold them."""
