"""Generated traffic: requests that are put together from conditions.

A condition is one thing that can be true of a request, such as "with tools" or "just after a
hang-up". It is one value of a factor, and a request has at most one value of each. `conditions`
lists them, and finds those that an API allows. A row is one test case: a request with its
conditions. `prompts` builds a row's call, and `rows` sends it amid the traffic that it names and
tells whether that came about. `combination` is the check that tests one row against its controls.

`scanning/generated/` chooses the rows to send, and shrinks one that fails.
"""
