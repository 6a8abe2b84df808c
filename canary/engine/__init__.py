"""A miniature inference engine: a simulation, in which faults are real slips in the machinery.

It imports nothing from the detector and knows nothing of canaries. Start at `replica.py`.

`config` lists the faults. Each is a branch on `slips("its-name")`, so a search for its name finds
it. A completion passes through these, in order:

- `server` routes it, and `completions` speaks the API;
- `conversations`, `template` (with `sight`, for images) and `tokenizer` turn it into tokens;
- `gateway` may turn it away;
- `replica` moves it through the KV pages of two `pool`s, with a `prefix_cache`;
- `model` answers from whatever those pages hold, and `engine` adds its thinking.

`scoring` and `objects` serve the other routes. `customers` and `letters` are the other people
whose text can leak.
"""
