"""What a repro script runs. It may use only the standard library.

The script is these modules, one after another, with the scan's own functions that they import and
with the plan of one case.
"""
