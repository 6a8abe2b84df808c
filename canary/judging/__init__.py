"""From findings and coverage to a verdict."""
