"""Prompts of an exact length that hold canaries.

`phrases` has what a prompt says, and `filler` the lines that make up its length. `builder` learns
what each costs from the engine's own counts, and puts together prompts that repeat one canary.
`markers` builds on it, for prompts whose every page matters. `tokenizer` counts for an engine that
does not, and `pictures` draws a canary as an image.
"""
