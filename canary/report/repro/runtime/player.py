"""Plays a plan's actions, and gives the verdict."""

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
from canary.model.observation import Observation, Reader
from canary.prompts.filler import filler_line
from canary.report.repro.runtime.answers import Answer, Received, answer_in, everything_in, text_in
from canary.report.repro.runtime.client import LOCK, LONGEST_WAIT, Client, finish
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


@dataclass
class Round:
    """What one playing of a list of actions has drawn and received, by slot and by request."""

    appraised: set[int]
    drawn: dict[str, str] = field(default_factory=dict)
    seen: dict[int, Observation] = field(default_factory=dict)
    kept: dict[int, SimpleNamespace] = field(default_factory=dict)

    def filled(self, text: str) -> str:
        return re.sub(r"<([cnr]\d+)>", lambda name: self.drawn[name[1]], text)


class Player:
    def __init__(self, plan: Plan, client: Client, budget: int, secrets: list[Any]) -> None:
        """`secrets` are the fields of --body, and then those of each --variant."""
        self.plan, self.client, self.budget, self.secrets = plan, client, budget, secrets
        self.canaries, self.evidence = Canaries(), Evidence(plan)
        calibration: Any = plan.calibration and SimpleNamespace(**plan.calibration)
        # Unless a count was the fault, the engine may have a slightly different tokenizer.
        is_inexact = plan.is_inexact or not plan.judges_counts
        self.reader = Reader(calibration, inexact=is_inexact, always_counts=False)
        self.spent = self.controls_played = 0
        self.added: int | None = None  # to each count, beyond what the scan's engine added
        self.response_ids: set[str] = set()
        self.hang_ups = self.hang_ups_in_time = 0

    def run(self) -> NoReturn:
        plan, evidence = self.plan, self.evidence
        self.play(plan.opening)
        for _ in range(plan.attempts):
            for _ in range(plan.rounds):
                self.play(plan.sequence)
                if self.canaries.least_chance <= SURE:
                    finish(4, "SUSPECT: answers held parts of other prompts' canaries")
                evidence.end_if_certain()
                if evidence.is_frequent:
                    self.compare_with_controls()
            if evidence.trials["symptom"]:
                self.compare_with_controls()
            if not evidence.unexplained and not self.canaries.lenders:
                break
        if doubt := self.doubt():
            finish(5, f"INCONCLUSIVE: {doubt}")
        finish(0, "CLEAN: the fault did not appear")

    def compare_with_controls(self) -> None:
        self.evidence.end_if_clear()
        while self.controls_played < MOST_CONTROLS:
            self.play(self.plan.control)
            self.controls_played += 1
            self.evidence.end_if_clear()

    def doubt(self) -> str | None:
        """Returns why the engine cannot be called clean, although no fault was shown."""
        plan, evidence, canaries = self.plan, self.evidence, self.canaries
        if plan.unseen:
            return f"this script cannot judge {' or '.join(plan.unseen)}; run `canary verify`"
        odd = evidence.unexplained + evidence.without_evidence + len(canaries.partly_seen)
        if odd or len(canaries.lenders) > 1:
            return f"{odd or len(canaries.lenders)} of the trials were neither sound nor refused"
        if not evidence.trials.total():
            return "no trial could be made"
        if self.hang_ups and not self.hang_ups_in_time:
            return "the engine answered before any request could hang up"
        if plan.was_between_accounts and len(set(self.client.keys)) < 2:
            return "the leak was between two accounts; give --key-env twice"
        return None

    def play(self, actions: list[Action], state: Round | None = None) -> None:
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
        route = send.route or self.plan.route
        recalled = re.findall(r"\br\d+\b", f"{route} {send.slots}")
        if not all(map(state.drawn.get, recalled)):
            return  # it is about something that was not stored, or not said
        with LOCK:
            body, own = self.body_of(send, state)
            self.spent += cost_of([send], self.plan)
        if self.spent > self.budget:
            finish(5, f"INCONCLUSIVE: the budget of {self.budget:,} tokens is used up")
        received = self.client.post(send, body, state.filled(route), self.patience_for(send))
        with LOCK:
            self.hang_ups += bool(send.hang_up)
            if received:
                self.take_in(send, body, own, received, state)
            else:
                self.hang_ups_in_time += 1

    def patience_for(self, send: Send) -> float:
        """A longer prompt than any so far may hang, and hold pages that others need."""
        with LOCK:
            longest = max(self.evidence.honest, default=0)
            if send.role != "probe" or not 0 < longest < send.tokens:
                return LONGEST_WAIT
            expected = max(self.evidence.honest[longest]) * send.tokens / longest
        return min(LONGEST_WAIT, 20 + 5 * expected)

    def take_in(
        self, send: Send, body: str, own: list[str], received: Received, state: Round
    ) -> None:
        text, labels = text_in(received.raw), [state.drawn[name] for name in send.labels]
        answer = answer_in(received, own, labels, is_a_document=send.is_kept)
        counted = answer.prompt_tokens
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
            finish(5, "INCONCLUSIVE: a prompt that should fit was not served")
        if send.id not in state.appraised and not send.hang_up:
            self.evidence.add(seen, is_a_document=False)

    def observe(
        self, send: Send, own: list[str], answer: Answer, text: str, state: Round
    ) -> Observation:
        """Returns what the scan would make of this answer."""
        if answer.prompt_tokens and send.is_plain:
            if self.added is None and send.role == "control":
                self.added = answer.prompt_tokens - send.tokens
            answer.prompt_tokens -= self.added or 0
        if follows := state.seen.get(send.follows or 0):
            earlier = state.kept[follows.id].text
            if text and earlier:
                answer.same_text = opening_of(text) == opening_of(earlier)
            has_own_ids = len(self.response_ids) > 1
            if has_own_ids and answer.provider_id == follows.response.provider_id != "":
                answer.same_id_as = follows.id
        self.response_ids.add(answer.provider_id)
        known = {"canaries": own, "markers": len(send.labels), "retry": False, "conditions": ()}
        known["slack"] = 0
        known["account"] = send.account % len(self.client.keys)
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

    def is_an_obstacle(self, send: Send, seen: Observation) -> bool:
        """Returns whether the trigger could not be set up. A filter may refuse a plant."""
        is_needed = send.role == "setup" and not send.layout.startswith("planted")
        may_fail = send.is_kept or send.hang_up or send.expects == "refusal"
        if not is_needed or may_fail or seen.answered or seen.response.filtered:
            return False
        return not any(shows(seen) for shows in self.plan.compared)  # an error may be the symptom

    def look_again(self, action: Appraise | Recall, state: Round) -> None:
        kept = state.kept.get(action.id)
        if isinstance(action, Recall):
            picked = action.by(kept) if kept else None
            state.drawn[f"r{action.id}"] = picked or state.filled(action.otherwise)
        elif kept:
            seen, others = state.seen[action.id], [state.kept[each] for each in action.among]
            seen.notes = action.by(kept, others, state.filled(action.text))
            self.evidence.add(seen, is_a_document=True)

    def body_of(self, send: Send, state: Round) -> tuple[str, list[str]]:
        """Returns the request's body, and the canaries in it."""
        plan, names = self.plan, send.slots.split()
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
            variant = [] if send.variant is None else self.secrets[send.variant + 1 :][:1]
            body = json.dumps(merged(json.loads(body), self.secrets[0], *variant))
        return body, [state.drawn[name] for name in names if name[0] == "c"]

    def draw(self, kind: str) -> str:
        if kind == "c":
            return self.canaries.draw()
        return random.choice(WORDS) if kind == "w" else str(random.randrange(10**7, 10**8))

    def written_out(self, tag: re.Match[str]) -> str:
        """Returns what a tag in a text stands for."""
        if tag[1] == "picture":
            return self.plan.draw_picture(tag[2]) if self.plan.draw_picture else ""
        if tag[1] == "digits":
            numbers = (f"{random.randrange(10**10):010}" for _ in range(int(tag[2])))
            return escaped("".join(",".join(number) + "\n" for number in numbers))
        first, count = map(int, tag[2].split())
        return escaped("".join(map(filler_line, range(first, first + count))))


def escaped(text: str) -> str:
    return json.dumps(text)[1:-1]


def opening_of(text: str) -> str:
    return " ".join(text.split())[:COMPARED_CHARS]


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None
