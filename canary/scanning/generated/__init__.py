"""Explores combinations of conditions with generated traffic, and follows up what it shows.

Many faults need two or three ordinary conditions at once, such as `logprobs` just after a hang-up.
A condition is one value of a factor. A row is one request with its conditions, and sending it
brings about the traffic that they name. `canary.checks.generated` defines both.

1. `exploration` first finds which conditions the API takes, by sending each new one by itself.
2. `space` lists the pairs and triples of those, and counts the ones that the client saw happen.
3. `schedule` orders the rows: a covering array of the pairs, one of the triples, and then random
   draws. Long prompts and floods have queues of their own, each with a share of the tokens.
4. `exploration` sends each row. A refusal is cut down to the conditions that cause it, and those
   are banned. A foreign canary is proof, as anywhere. A wrong answer or an error is only a lead.
5. `leads` sends a lead again beside its control: the same text, with no traffic around it. One that
   recurs clearly more often becomes a `Combination` experiment, which the judge decides.
6. `shrinking` drops a failed row's conditions one by one, for as long as the fault still shows. The
   finding names what remains.

`steps` has the two steps that do this. `generated` makes one pass with short prompts, and `soak`
goes on until its time or its budget ends. A seed repeats the plan; the canaries stay random.
"""
