"""The scheduled probe: its config, its state, its schedule, and how it raises the alarm."""
