"""Plans a scan and carries it out: the steps, the live lab and its guards, and `verify`.

`planning` turns options and a probe into steps and a budget, and `runner` runs them in turn through
the `Session` of `sending`. A step is a check or a `Procedure`. `experiments` runs any check, and
`dry_run` gives its cost beforehand. A procedure steers the scan itself: `calibrate`, the searches
of `overflow`, and the traffic of `generated`. After each step, `shapes` follows up wrong answers
that may be due to the shape of their requests.

`preflight` stands apart. It reads the limits that a deployment states, through `survey`, and sends
no prompt.
"""
