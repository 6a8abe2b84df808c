"""`canary audit`: from request logs, which responses were affected and whose data was exposed."""
