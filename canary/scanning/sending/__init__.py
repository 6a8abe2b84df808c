"""Sends what checks ask for: the lab, its guards, calibration, and the settling loop."""
