"""Tests prompts near and over the engine's limits. It is a search, so it takes several steps.

The fault: an engine admits a prompt that does not fit its pool, and answers it from pages that
other requests left behind. A sound engine reads a prompt of any length, or refuses it.

1. `edge` finds the longest prompt that is read. It climbs from a short one, or starts from the
   limits that the engine states, and bisects. It stops before it goes over a stated limit.
2. `plant` fills the pages with canaries, so that an answer from stale pages would be proof.
3. `overflow` tests just over the edge, near the context and over it. The lengths at which one
   faulty replica of many would show get many trials, and the others one.
4. `ladder` tests the lengths between, since a gateway can route by length. `lengths` tests those
   that the user gives, and `donors` the refused ones, each just after another tenant's answer.
5. Each of those follows a suspect answer with rounds of planting and testing, until one is proof.
6. After a finding, `threshold` bisects for both ends of the faulty window, and the runner has
   `narrow_safe_length` look for a limit that a gateway can enforce.

Every length that is tested, even in passing, is an experiment. The steps only choose lengths. The
judge says whether each passes, fails or needs more trials, by the rules of `LengthLogic`.

Two things can mislead a search. A gate in front of the engine may turn prose away for its
characters, which looks like an edge, so dense text is tried beside it. And a search can spend the
budget before it has confirmed what it met, so it keeps a reserve for that.

- `search`: single trials, the climb and the bisections; the steps `edge` and `threshold`.
- `gate` and `reserve`: those two safeguards of a search.
- `experiments`: how a length is declared and judged, and how its trials are sent.
- `lengths`: the steps `overflow`, `ladder` and `lengths`.
- `planting`: the step `plant`, and the rounds of proof.
- `donors` and `safe_length`: one step each.
"""
