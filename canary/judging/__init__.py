"""What a history means: from one answer, to one experiment, to the verdict."""
