"""Says what a history means: which experiments failed or passed, and what the others still need.

The judge sends nothing and reads only the history, so a saved run is judged as a live one is.
Outside `monitors/` it names no check, code or dialect. It works in four stages.

1. Index. `RunIndex` sorts the observations into trials and controls, for the whole run and for
   each replica (`index`, `run_index`, `fleet`). It shows each one to the `monitors`, which need no
   controls: another request's canary is proof by itself.
2. Decide each experiment (`rule`). Its check says what the symptoms are, and which trials met the
   trigger (`logic`). Each symptom's rate in trials is compared with that in controls
   (`comparison`, `stats`). The experiment fails on a monitor's alarm, or if chance would give so
   many symptoms less than once in 10,000, by a bound that holds however often the scan looks. It
   passes if enough trials met the trigger, and each symptom is absent, is explained by the
   controls' rate, or came once and never again. Otherwise it is undecided, and names the requests
   that would help (`results`, `reasons`). A live scan sends those, and asks again.
3. Combine the replicas (`judge`). The rule is applied to each named replica, and to all of them
   together, and the worst result stands. No request can be aimed at a replica, so `reach` says
   when to stop waiting for one.
4. Sum up (`verdict`). Proof is `leak`, and any other finding `suspect`. With none, the run is
   `clean` only if `undecided` finds nothing left open. The verdict also says how each check ended
   (`ends`), what was not tested (`coverage`), which replicas and lengths are sound (`replicas`,
   `safe_length`), what markers showed (`losses`), whether a fix holds (`retest`), and what it all
   cost (`spending`).

Beside these, `limits` reasons about the engine's pool and context, `case` says what failed so that
it can be repeated, and `installed` looks checks up by name.
"""
