"""A standalone script that reproduces a run's fault, for someone who has never seen this tool."""

from canary.report.repro.writing import script

__all__ = ["script"]
