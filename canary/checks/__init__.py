"""The checks: what traffic to send, and what counts as a symptom of a fault.

A check derives from `base.Check`, which has the hooks of docs/plugins.md. The built-in ones derive
from `full_check.FullCheck`, which adds those of a probe's `step` and of the judge. A check sends
through a `lab.Lab`, and never sees whether that is a real session or a dry run.

Checks share their `triggers` (did the traffic come about?) and their `symptoms` (did an answer go
wrong?). `change_point` and `collapse` decide whether misses are the engine's or the model's.
`engine_size` gives lengths and costs. `sized`, `carriers` and `cached_length` each serve a few
checks. Every other module, and `generated/`, `scoring/` and `stored/`, holds checks of its own.
"""
