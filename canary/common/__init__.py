"""Plumbing that every layer uses. It knows nothing of engines, prompts or verdicts."""
