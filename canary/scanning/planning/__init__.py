"""From a probe and options to a costed plan, and from that to a run."""
