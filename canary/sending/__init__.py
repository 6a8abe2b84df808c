"""What steps send through: the session, and the guards around it."""
