"""The data that all other parts share: calls, events, observations and findings.

A check builds a `call`, which holds `canaries`. All that then happens is recorded as `events`,
which `store` writes to `history.jsonl` and reads back, through `migrations` if the file is old.
`history` folds the events up. It pairs each request with its response in an `observation`, and has
`output_limits` learn, with `thinking` and `surcharge`, how many tokens an answer needs. The judge
turns a history into the records of `finding`.
"""
