"""What to send, and what counts as a symptom. One file a check; `overflow` is a folder."""
