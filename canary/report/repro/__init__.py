"""A standalone script that reproduces a run's fault, for someone who has never seen this tool.

`writing` makes the failed experiment again in a dry run, and writes its requests down as a plan.
`runtime` plays such a plan and judges the answers. `embedding` copies into the script the source of
the runtime, and of the scan's own rules that it uses.
"""

from canary.report.repro.writing import script

__all__ = ["script"]
