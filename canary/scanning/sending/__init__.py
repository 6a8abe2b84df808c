"""Sends what checks ask for, without harming the engine or exceeding the budget.

`session.Session` is the lab of a live run. Each call that it is given goes this way:

- `attempts` sends it until the engine stops turning it away. Before each attempt it passes
  `bystanders` (lockouts), `guards` (hangs), `waiting` (rate limits) and `budget`.
- `exchanges` records the request, sends it, and records the response.
- `errors` says what an error means, and whether another parameter may avoid it.
- `reactions` learns from the response, and stops the run on proof or a denied key.

`traffic` knows which requests are open, `company` what other scans share with this one, and
`deadlines` how much time is left.

The other modules send through a session. `calibration`, `counting`, `controls`, `listing` and
`replicas` learn what the engine and the model can do. `follow_ups` sends whatever the judge needs
to decide an experiment.
"""
