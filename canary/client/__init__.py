"""The only code that talks to an engine.

Before a run, `endpoint` turns a URL and options into paths, headers and `credentials`, and
`discovery` reads the limits that the engine publishes (`nodes`, `deployment`).

A request then passes through these, in order:

- `parameters` and `dialects` turn a call into a URL and a body;
- `exchange` sends and times it, over `http` and `sockets`;
- `stream` splits the bytes that come back into events, which `reply` gathers in memory;
- `summary` reduces the reply to what the history may hold, with the help of `outcomes`, `usage`,
  `rate_limits`, `attribution` and `fingerprints`. An answer's text stops there.
"""
