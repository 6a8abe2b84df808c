"""Plays a plan's actions, and gives the verdict.

The opening is played once, and then the trials, round after round, with fresh canaries in each.
Proof of a leak ends the script at once. Controls are sent only when the trials have shown symptoms,
until the difference is clear or the controls are used up. If symptoms remain that decide nothing,
all the rounds are played again, as often as the plan allows.
"""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

from canary.judge.stats import SURE
from canary.model.call import merged
from canary.model.canaries import WORDS
from canary.model.events import LENGTH_TRIAL
from canary.model.observation import Observation, Reader
from canary.prompts.filler import filler_line
from canary.report.repro.runtime.answers import Answer, Received, answer_in, everything_in, text_in
from canary.report.repro.runtime.client import (
    EXIT_CLEAN,
    EXIT_INCONCLUSIVE,
    EXIT_SUSPECT,
    LOCK,
    LONGEST_WAIT,
    Client,
    finish,
)
from canary.report.repro.runtime.evidence import MOST_CONTROLS, Canaries, Evidence
from canary.report.repro.runtime.plan import (
    Action,
    Appraise,
    Plan,
    Recall,
    Send,
    Together,
    actions_in,
    cost_of,
)

COMPARED_CHARS = 64  # of two answers, to tell that they are the same
# A long prompt is taken to hang after so many times its expected wait, and so many seconds more.
PATIENCE_FACTOR = 5
PATIENCE_SECONDS = 20


@dataclass
class Round:
    """What one playing of a list of actions has drawn and received, by slot and by request."""

    appraised: set[int]  # the requests that are counted only once they have been appraised
    drawn: dict[str, str] = field(default_factory=dict)
    seen: dict[int, Observation] = field(default_factory=dict)
    kept: dict[int, SimpleNamespace] = field(default_factory=dict)

    def filled(self, text: str) -> str:
        """Returns a text with what was drawn or recalled in place of `<c1>`, `<n2>` and `<r3>`."""
        return re.sub(r"<([cnr]\d+)>", lambda name: self.drawn[name[1]], text)


class Player:
    """Sends a plan's requests within a budget, and judges their answers."""

    def __init__(self, plan: Plan, client: Client, budget: int, secrets: list[Any]) -> None:
        """`budget` is in tokens. `secrets` are the fields of --body, and then of each --variant."""
        self.plan, self.client, self.budget, self.secrets = plan, client, budget, secrets
        self.canaries = Canaries()
        self.evidence = Evidence(plan)
        calibration: Any = SimpleNamespace(**plan.calibration) if plan.calibration else None
        # Unless a count was the fault, the engine may have a slightly different tokenizer.
        is_inexact = plan.is_inexact or not plan.judges_counts
        self.reader = Reader(calibration, inexact=is_inexact, always_counts=False)
        self.spent = 0  # tokens
        self.controls_played = 0
        self.added: int | None = None  # to each count, beyond what the scan's engine added
        self.response_ids: set[str] = set()
        self.hang_ups = 0
        self.hang_ups_in_time = 0  # those that came before the answer had ended

    def run(self) -> NoReturn:
        """Plays the whole plan, and exits with the verdict.

        Controls, which are requests without the fault's trigger, are sent only once the trials have
        shown signs of it. While signs remain that decide nothing, all the rounds are played again,
        up to `plan.attempts` times in all.
        """
        plan, evidence = self.plan, self.evidence
        self.play(plan.opening)
        if plan.interruptions:
            self.play_a_round()  # most faults show without them
            self.play(plan.interruptions)
            self.hang_ups = self.hang_ups_in_time = 0  # these must not stand in for the trials' own
        for _ in range(plan.attempts):
            for _ in range(plan.rounds):
                self.play_a_round()
            if evidence.trials["symptom"]:
                self.compare_with_controls()
            if not evidence.unexplained and not self.canaries.pair_sources:
                break
        if reason := self.why_not_clean():
            finish(EXIT_INCONCLUSIVE, f"INCONCLUSIVE: {reason}")
        finish(EXIT_CLEAN, "CLEAN: the fault did not appear")

    def play_a_round(self) -> None:
        """Plays one round of trials, and ends the script if the fault is then clear."""
        self.play(self.plan.sequence)
        if self.canaries.least_chance <= SURE:
            finish(EXIT_SUSPECT, "SUSPECT: answers held parts of other prompts' canaries")
        self.evidence.end_if_certain()
        if self.evidence.is_frequent:
            self.compare_with_controls()

    def compare_with_controls(self) -> None:
        """Plays controls until the fault is clear, which ends the script, or they are used up."""
        self.evidence.end_if_clear()
        while self.controls_played < MOST_CONTROLS:
            self.play(self.plan.control)
            self.controls_played += 1
            self.evidence.end_if_clear()

    def why_not_clean(self) -> str | None:
        """Returns why the engine cannot be called clean, although no fault was shown."""
        plan, evidence, canaries = self.plan, self.evidence, self.canaries
        if plan.unseen:
            return f"this script cannot judge {' or '.join(plan.unseen)}; run `canary verify`"
        odd = evidence.unexplained + evidence.without_evidence + len(canaries.partly_seen)
        if odd or len(canaries.pair_sources) > 1:
            return (
                f"{odd or len(canaries.pair_sources)} of the trials were neither sound nor refused"
            )
        if not evidence.trials.total():
            return "no trial could be made"
        if self.hang_ups and not self.hang_ups_in_time:
            return "the engine answered before any request could hang up"
        if plan.was_between_accounts and len(set(self.client.keys)) < 2:
            return "the leak was between two accounts; give --key-env twice"
        return None

    def play(self, actions: list[Action], state: Round | None = None) -> None:
        """Carries out these actions in order. A number among them is a pause, in seconds.

        `state` holds the canaries and replies of the current round. Without it, a new one begins.
        """
        state = state or Round(
            {each.id for each in actions_in(actions) if isinstance(each, Appraise)}
        )
        for action in actions:
            if isinstance(action, Send):
                self.exchange(action, state)
            elif isinstance(action, Appraise | Recall):
                with LOCK:
                    self.look_again(action, state)
            elif isinstance(action, Together):
                with ThreadPoolExecutor(action.at_once) as pool:
                    list(pool.map(lambda job: self.play(job, state), action.jobs))
            else:
                time.sleep(action)

    def exchange(self, send: Send, state: Round) -> None:
        """Sends one request and takes in its reply. Ends the script if the budget is too small.

        It is skipped if it needs text from an earlier reply (a slot such as `r3`) that never came.
        """
        route = send.route or self.plan.route
        recalled = re.findall(r"\br\d+\b", f"{route} {send.slots}")
        if not all(map(state.drawn.get, recalled)):
            return  # it is about something that was not stored, or not said
        with LOCK:
            body, own = self.body_of(send, state)
            self.spent += cost_of([send], self.plan)
        if self.spent > self.budget:
            finish(
                EXIT_INCONCLUSIVE, f"INCONCLUSIVE: the budget of {self.budget:,} tokens is used up"
            )
        received = self.client.post(send, body, state.filled(route), self.patience_for(send))
        with LOCK:
            if send.hang_up:
                self.hang_ups += 1
            if received:
                self.take_in(send, body, own, received, state)
            else:
                self.hang_ups_in_time += 1

    def patience_for(self, send: Send) -> float:
        """Returns the seconds to wait for a reply.

        A test of a longer prompt than any so far may hang, and hold KV cache that others need. So
        it is given up sooner, at a multiple of the wait that shorter prompts predict.
        """
        with LOCK:
            longest = max(self.evidence.honest, default=0)
            if send.role != LENGTH_TRIAL or not 0 < longest < send.tokens:
                return LONGEST_WAIT
            expected = max(self.evidence.honest[longest]) * send.tokens / longest
        return min(LONGEST_WAIT, PATIENCE_SECONDS + PATIENCE_FACTOR * expected)

    def take_in(
        self, send: Send, body: str, own: list[str], received: Received, state: Round
    ) -> None:
        """Records a reply, prints a line about it, searches it for canaries, and counts it.

        `own` are the request's canaries. It ends the script if a needed setup request failed. A
        reply that a later `Appraise` will judge, or that was to be hung up on, is not counted here.
        """
        text = text_in(received.raw)
        labels = [state.drawn[name] for name in send.labels]
        answer = answer_in(received, own, labels, is_a_document=send.is_kept)
        counted = answer.prompt_tokens  # as the engine gave it; `observe` adjusts it
        seen = state.seen[send.id] = self.observe(send, own, answer, text, state)
        raw = received.raw if seen.answered else ""
        state.kept[send.id] = SimpleNamespace(
            sent=parsed(body), body=parsed(raw), raw=raw, text=text
        )
        number = self.canaries.issued.index(own[0]) + 1 if own else ""
        waited = f", first text after {received.first_token:.2f} s" if received.first_token else ""
        print(
            f"{send.role} {number}: HTTP {received.status}, prompt_tokens {counted or '?'}"
            f"{waited}, {seen.reading}"
        )
        self.canaries.search(own, everything_in(received), text)
        if self.is_an_obstacle(send, seen):
            finish(EXIT_INCONCLUSIVE, "INCONCLUSIVE: a prompt that should fit was not served")
        if send.id not in state.appraised and not send.hang_up:
            self.evidence.add(seen, is_a_document=False)

    def observe(
        self, send: Send, own: list[str], answer: Answer, text: str, state: Round
    ) -> Observation:
        """Returns the request and its answer as an `Observation`, which the scan's rules can judge.

        `own` are the request's canaries, and `text` is what was generated.
        """
        self.adjust_the_count(send, answer)
        if follows := state.seen.get(send.follows or 0):
            self.compare_with_earlier(answer, text, follows, state.kept[follows.id].text)
        self.response_ids.add(answer.provider_id)
        known = {
            "canaries": own,
            "markers": len(send.labels),
            "retry": False,
            "conditions": (),
            "slack": 0,
            "account": send.account % len(self.client.keys),
        }
        request: Any = SimpleNamespace(**vars(send) | known)
        response: Any = answer
        return Observation(
            request,
            response,
            self.reader.read(request, response),
            follows=follows,
            after=state.seen.get(send.after or 0),
            count_error=self.reader.count_error(request, response),
        )

    def adjust_the_count(self, send: Send, answer: Answer) -> None:
        """Takes out of `prompt_tokens` what this engine adds to each prompt beyond the plan's size.

        That is learnt from the first control. Only plain prompts, of known length, are adjusted.
        """
        if answer.prompt_tokens and send.is_plain:
            if self.added is None and send.role == "control":
                self.added = answer.prompt_tokens - send.tokens
            answer.prompt_tokens -= self.added or 0

    def compare_with_earlier(
        self, answer: Answer, text: str, earlier: Observation, earlier_text: str
    ) -> None:
        """Notes in `answer` whether it has the text, or the id, of the answer that it follows."""
        if text and earlier_text:
            answer.same_text = opening_of(text) == opening_of(earlier_text)
        has_own_ids = len(self.response_ids) > 1  # some engines give every answer the same
        is_the_same_id = answer.provider_id == earlier.response.provider_id
        if has_own_ids and answer.provider_id and is_the_same_id:
            answer.same_id_as = earlier.id

    def is_an_obstacle(self, send: Send, seen: Observation) -> bool:
        """Returns whether a request that only sets up the fault failed, so no test can follow.

        One that only fills the cache with canaries ("planted") does not count, since a filter may
        refuse it. Nor does one that is allowed to fail, or whose failure is a sign of the fault.
        """
        is_needed = send.role == "setup" and not send.layout.startswith("planted")
        may_fail = send.is_kept or send.hang_up or send.expects == "refusal"
        if not is_needed or may_fail or seen.answered or seen.response.filtered:
            return False
        return not any(shows(seen) for shows in self.plan.compared)  # an error may be the symptom

    def look_again(self, action: Appraise | Recall, state: Round) -> None:
        """Has an action's function read an earlier reply.

        A `Recall` picks a text from it for later requests, or else takes its fallback. An
        `Appraise` takes notes on it, by which it is then counted.
        """
        kept = state.kept.get(action.id)
        if isinstance(action, Recall):
            picked = action.by(kept) if kept else None
            state.drawn[f"r{action.id}"] = picked or state.filled(action.otherwise)
        elif kept:
            seen = state.seen[action.id]
            others = [state.kept[each] for each in action.among]
            seen.notes = action.by(kept, others, state.filled(action.text))
            self.evidence.add(seen, is_a_document=True)

    def body_of(self, send: Send, state: Round) -> tuple[str, list[str]]:
        """Returns the request's body with its placeholders filled in, and the canaries in it.

        A placeholder's canary, word or number is drawn at its first use in a round, and then kept.
        """
        plan = self.plan
        names = send.slots.split()
        for name in names:
            if name not in state.drawn:
                state.drawn[name] = self.draw(name[0])
        slots = [escaped(state.drawn[name]) for name in names]
        body = ""
        for piece in send.body:
            number, times = piece if isinstance(piece, tuple) else (piece, 1)
            body += re.sub(r"<(\d+)>", lambda slot: slots[int(slot[1])], plan.texts[number]) * times
        body = body.replace("<LIMIT>", str(max(send.max_tokens, plan.fewest_tokens)))
        body = re.sub(r"<(picture|digits|filler)>(.*?)</\1>", self.written_out, body)
        if plan.withheld and not send.method:
            body = self.with_secrets(body, send.variant)
        return body, [state.drawn[name] for name in names if name[0] == "c"]

    def with_secrets(self, body: str, variant: int | None) -> str:
        """Returns a body with the fields of --body merged in, and those of its variant if given."""
        common, *variants = self.secrets
        own = [] if variant is None else variants[variant : variant + 1]
        return json.dumps(merged(json.loads(body), common, *own))

    def draw(self, kind: str) -> str:
        """Returns a fresh canary (c), word (w) or number (n)."""
        if kind == "c":
            return self.canaries.draw()
        return random.choice(WORDS) if kind == "w" else str(random.randrange(10**7, 10**8))

    def written_out(self, tag: re.Match[str]) -> str:
        """Returns the content for a placeholder in a body: a picture, random digits or filler.

        `<picture>` holds the words to draw, `<digits>` a count of lines, and `<filler>` the number
        of its first line and a count.
        """
        if tag[1] == "picture":
            return self.plan.draw_picture(tag[2]) if self.plan.draw_picture else ""
        if tag[1] == "digits":
            numbers = (f"{random.randrange(10**10):010}" for _ in range(int(tag[2])))
            return escaped("".join(",".join(number) + "\n" for number in numbers))
        first, count = map(int, tag[2].split())
        return escaped("".join(map(filler_line, range(first, first + count))))


def escaped(text: str) -> str:
    """Returns a text as it is written inside a JSON string."""
    return json.dumps(text)[1:-1]


def opening_of(text: str) -> str:
    """Returns the start of a text, with its spacing evened out."""
    return " ".join(text.split())[:COMPARED_CHARS]


def parsed(text: str) -> Any:
    """Returns the value of a JSON text, or None if it is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return None
