"""One file a dialect: it maps calls to the bodies of one API, and its replies back."""
