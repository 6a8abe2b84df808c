"""How servers word their errors. The scan and the repro script both go by these."""

import re

TOO_LONG = re.compile(
    r"context[ _](length|window|size)(?! has been exceeded)|max(imum)?[ _-]model[ _-]len"
    r"|(prompt|input|message)s? (is |are )?too long|too many (input |swa kv )?tokens"
    r"|exceeds? (the )?max\w* (allowed |input )?(length|number of tokens)"
    r"|exceeds the (unified )?kv (memory|byte) budget|should not exceed max_num_tokens"
    r"|input token count.{0,40}exceeds|configured limit of \d+ tokens"
    r"|must have less than \d+ tokens|max_new_tokens` must be <= \d+"
    r"|(model takes|kv cache holds) at most|maximum (prompt|input) length is"
    r"|exceeds? (the )?context limit|more than max tokens allowed",
    re.IGNORECASE,
)
RATE = re.compile(
    r"rate.?limit|per min|too many requests|\"code\": 429|throttl|too many tokens, please wait",
    re.IGNORECASE,
)
OUT_OF_CREDIT = re.compile(
    r"insufficient_quota|daily free allocation|\"code\": 3036|billing_not_active"
    r"|budget has been exceeded|budget_exceeded|credit balance is too low|insufficient balance",
    re.IGNORECASE,
)

# Finish reasons. Any that is not usual says that the engine did not answer as it normally does.
USUAL_FINISH = re.compile(
    r"stop(_sequence)?|length|max_(output_)?tokens|end_turn|eos(_token)?|tool_(calls|use)"
    r"|function_call",
    re.IGNORECASE,
)
FINISH_FOR_THE_CONTEXT = re.compile(r"context|model_length|too_long", re.IGNORECASE)
