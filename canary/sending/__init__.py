"""Sends what a run needs: the session and its guards, the searches, and the settling loop."""
