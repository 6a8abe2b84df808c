"""What a repro script runs. It may use only the standard library.

The script is these modules, one after another, with the scan's own functions that they import and
with the plan of one case. They share one namespace, so no two may define the same name.

`command` reads the arguments and starts a `Player`. That sends the `plan`'s requests through the
`client`, takes each reply apart with `answers`, and hands it to `evidence`. Whichever of them can
first tell the verdict ends the process, with `finish`.
"""
