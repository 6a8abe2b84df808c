"""Turns a probe and options into a costed plan, before any prompt is sent.

`plan.make_plan` is the way in. It takes the steps from `probe` and `names`, a user's own request
from `shapes`, the model from `models`, the engine's stated limits from `hints`, and the price of
each step from `costs`. `resuming` lets a plan count the evidence of a run that was cut short.
`rerun` says which experiments of a faulty run to repeat, and `verification` plans that run.
"""
