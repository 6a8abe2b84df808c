"""`canary watch`: scans targets on a schedule, within a daily budget, and raises the alarm.

A *pass* is one run against one target. It holds short checks, and may hold a *round* of long
prompts and the retest of an open finding.

- Running: `schedule` runs a `watcher` for each target of the `config`, or for each model of a
  `model_list`. `preflights` fill the time between passes, and `notes` bring an operator's commands.
- One pass: `plan` shares the `budget` over the day, `passes` picks the steps with the help of
  `rotation`, `supervisor` follows the run, and `outcomes` takes its result into the state.
  `forecast` describes the plan for `--check`.
- Memory: each target has a `state`, with its `open_finding`s and its `spending`. `store` keeps it,
  and `migration` reads its older format. `recorder` adds `entries` to the `ledger`.
- Telling: `alerts` words a message, and `delivery` takes it to each `webhook`. `status`, `metrics`
  and `server` show the present, and `timeline`, `period` and `period_report` the past.
"""
