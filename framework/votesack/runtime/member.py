"""The members: the config that says how each is called, and one attempt at a call.

That config is the only file that may name code to run. A server may quote its request, and a function
anything, so every error loses the members' keys here.
"""

import asyncio
import copy
import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import cached_property, lru_cache
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from votesack import defaults
from votesack.config import Config, Location, as_user_error, invalid
from votesack.data import limits
from votesack.data.answer import REFUSED, Answer, LabelCodes, is_no_answer, label_of
from votesack.data.call import Call, CallError, Reply, Request, Tokens, bill
from votesack.data.samples import sample_in
from votesack.data.text import as_text, clean, is_summary, loose_form, plain, words
from votesack.errors import VotesackError, listed, printable, quoted, suggestion
from votesack.io.files import ConfigSource, read_config
from votesack.io.outputs import storable
from votesack.plugin.answer_format import CheckedMatch, Matching
from votesack.plugin.connector import Connector, Forward
from votesack.policy.ensemble import CallSetup
from votesack.policy.session import answer_of
from votesack.runtime.rows import MESSAGES, PROMPT, TRUTH, Chat, Row, Template, answer_in, text_in

JUDGED = "answer"
"""In a judge's template, the name of the answer to score."""

_HOLDS_A_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTHORIZ", re.I)
_IN_AN_ADDRESS = re.compile(r"[?&][\w-]+=([^&#\s]+)")
# Shorter values under such names are switches and counts.
_SHORTEST_SECRET = 8
_LONGEST_CAUSE = 500
# Labels recur, so the reading of so many short ones is kept.
_VOTES_KEPT, _LONGEST_LABEL = 4096, 100
# OpenAI's rule of thumb.
_CHARACTERS_IN_A_TOKEN, _TOKENS_AROUND_A_TURN = 4, 4
_in_one_spelling = json.JSONEncoder(sort_keys=True, check_circular=False).encode
# A check is code that looks at one answer, and a client may be waiting for it.
_SECONDS_FOR_A_CHECK = 5
_NOT_FOR_A_CHECK = {"cost", "cost_per_second", "concurrency", "retries"}


class ModelsConfig(Config):
    """How each member is called, for recording and for serving alike."""

    labels: Annotated[list[str], Field(min_length=2, max_length=limits.CLOSED_LABELS.most)] | None = None
    """The valid answers. Without them, answers are free text."""
    system: str | None = None
    """The system message, as it stands."""
    template: str = "{prompt}"
    """The user's message, with columns in braces."""
    members: Annotated[dict[str, Connector], Field(min_length=1)]
    judge: Connector | None = None
    """Scores each answer. It has a `system` and a `template` of its own, or none."""
    match: CheckedMatch = None
    """When two answers are the same, as for `select`. A reply that holds no such answer is none."""
    check: Connector | None = None
    """A function of the row and the answer's text, as `module:name`. It may reject the answer, or rate it."""

    @field_validator("check", mode="before")
    @classmethod
    def _may_be_a_bare_function(cls, check: Any) -> Any:
        options = {"function": check} if isinstance(check, str) else check
        usual = {"kind": defaults.CONNECTOR_FOR_CHECKS, "timeout": _SECONDS_FOR_A_CHECK}
        return usual | options if isinstance(options, dict) else options

    @field_validator("labels", mode="before")
    @classmethod
    def _may_be_typed(cls, labels: Any) -> Any:
        if not isinstance(labels, list | tuple):
            return labels
        return [
            label_of(as_text(label)) if isinstance(label, str | int | float) else label for label in labels
        ]

    @field_validator("labels")
    @classmethod
    def _can_be_told_apart(cls, labels: list[str] | None) -> list[str] | None:
        seen: dict[str, str] = {}
        for label in labels or ():
            if not (label and label.isprintable()):
                raise ValueError(f"{quoted(label)} should be text on one line")
            if (form := words(loose_form(label))) in seen:
                raise ValueError(f"{listed([seen[form], label])} cannot be told apart in a reply")
            seen[form] = label
        return labels

    @field_validator("members", mode="before")
    @classmethod
    def _are_not_misplaced_keys(cls, members: Any) -> Any:
        """Catch slips that TOML and `--set` invite, which would otherwise be reported as something else."""
        for name, options in members.items() if isinstance(members, dict) else ():
            if isinstance(options, dict) and "labels" in options:
                raise invalid([((name, "labels"), "they are for all members; move them to the top")])
            if isinstance(options, dict) and "kind" not in options:
                advice = 'check the name, and put one with a dot in double quotes, as in members."gpt-4.1"'
                raise invalid([((name,), f"it has no `kind`; give it one, or {advice}")])
        return members

    @model_validator(mode="after")
    def _has_sound_names_and_prompts(self) -> Self:
        if mistakes := list(self._mistakes()):
            raise invalid(mistakes)
        return self

    def secrets(self) -> set[str]:
        """The values of the keys' variables, and of the options that are named like a secret."""
        secrets = set()
        for connector in filter(None, [*self.members.values(), self.judge]):
            variables = connector.key_variables()
            secrets |= {os.environ.get(name, "") for name in variables}
            secrets |= set(_secrets_in(connector.model_dump(), is_secret=False)) - set(variables)
        return secrets

    def with_one_sample(self, name: str) -> Self:
        """For a reference, which has one answer to a request."""
        once = {name: self.members[name].model_copy(update={"samples": 1})}
        return self.model_copy(update={"members": self.members | once})

    def refuse_unknown(self, option: str, name: str | None) -> None:
        if name is not None and name not in self.members:
            raise VotesackError(
                f"{option}: unknown member {quoted(name)}; {suggestion(str(name), self.members)}"
            )

    def _mistakes(self) -> Iterator[tuple[Location, str]]:
        prompts: dict[Location, ModelsConfig | Connector] = {(): self}
        for name, connector in self.members.items():
            prompts["members", name] = connector
            if not name or name != clean(name) or not name.isprintable() or is_summary(name):
                yield ("members",), f"{quoted(name)} cannot be a name in a table; rename it"
            if sample_in(name)[1] and self.members.get(sample_in(name)[0], connector).samples > 1:
                yield ("members",), f"{quoted(name)} reads as a sample's title; rename it"
        if self.labels and Matching(self.match).extracts:
            yield ("labels",), "they do not go with a `match` that finds the answer within a reply"
        for key, helper in (("judge", self.judge), ("check", self.check)):
            if helper and helper.samples > 1:
                yield (key, "samples"), "only a member can be asked again"
        if self.check and (self.check.chats or self.check.model_fields_set & _NOT_FOR_A_CHECK):
            yield ("check",), "it should be a function, with at most a `timeout` and a `version`"
        if self.judge:
            prompts["judge",] = self.judge
        for place, holder in prompts.items():
            if problem := holder.template is not None and _fault_of(holder.template, place == ("judge",)):
                yield (*place, "template"), problem
            if holder.system and f"{{{PROMPT}}}" in holder.system:
                yield (*place, "system"), f"it is sent as it stands; {{{PROMPT}}} belongs in `template`"


def _fault_of(template: str, is_the_judges: bool) -> str | None:
    try:
        columns = Template(template).columns
    except ValueError as error:
        return str(error)
    if is_the_judges:
        return None if JUDGED in columns else f"it must hold {{{JUDGED}}}, the answer to score"
    return "a member must not see the truth, which is not known in serving" if TRUTH in columns else None


def read_models(source: ConfigSource, overrides: Iterable[str]) -> tuple[ModelsConfig, Path]:
    """The config, and the folder that its paths start from."""
    document, folder = read_config(source, overrides)
    with as_user_error():
        return ModelsConfig.model_validate(document), folder


class Member:
    """A member, bound to its client. It builds requests, and reads and prices replies."""

    is_judge = False
    sample = 0

    def __init__(self, name: str, config: ModelsConfig, folder: Path) -> None:
        """The config's `system` and `template` count unless the connector has its own."""
        self.name = name
        self.connector = connector = getattr(config, name) if self.is_judge else config.members[name]
        self.origin = self
        """The member as the config names it, which its samples share."""
        self.labels = config.labels
        self.title = f"the {name}" if self.is_judge else quoted(name)
        prices = (connector.cost, connector.cost_per_second, connector.input_per_million)
        self.has_price = any(price is not None for price in prices)
        self.goes_by_time = connector.cost_per_second is not None or not (self.has_price or self.is_judge)
        """Whether other calls that slow it down would raise its cost."""
        self._secrets = config.secrets()
        self._vote_for = lru_cache(_VOTES_KEPT)(lambda label: self._as_vote(Answer(label)).label)
        self._system = config.system if connector.chats and connector.system is None else connector.system
        self.template = Template(connector.template or config.template) if connector.chats else None
        try:
            self.client = connector.bind(folder)
        except VotesackError as error:
            place = name if self.is_judge else f"members.{printable(name)}"
            raise VotesackError(f"{place}: {self._redacted(error)}") from None

    def at_sample(self, title: str, sample: int) -> Self:
        """The member under one sample's title. All samples share its client."""
        member = copy.copy(self)
        member.name, member.title, member.sample = title, quoted(title), sample
        return member

    def request(self, row: Row, chat: Chat | None) -> Request:
        """What it is asked about a row. It gets a copy without the truth, which it may change."""
        own = Row(plain(row))
        own.pop(TRUTH, None)
        if self.template:
            return self.chat_request(own, self.template, chat)
        if chat:
            own[MESSAGES] = plain(chat.messages)
        return Request(own, (), self.labels, sample=self.sample)

    def chat_request(self, row: Row, template: Template, chat: Chat | None) -> Request:
        if chat and MESSAGES in template.columns:
            row = Row({**row, MESSAGES: list(chat.messages)})
        prompt = template.filled(row)
        system = [{"role": "system", "content": self._system}] if self._system else []
        if chat is None:
            messages = [*system, {"role": "user", "content": prompt}]
            return Request(row, messages, self.labels, sample=self.sample)
        options = {name: value for name, value in chat.options.items() if name not in template.columns}
        turns = chat.messages_with(system, prompt)
        return Request(row, turns, self.labels, options=options, sample=self.sample)

    def key(self, request: Request) -> str:
        """A digest of all that shapes the call, but for the client's `dependencies`."""
        return digest_of_document([self.connector.kind, self.client.key(request)])

    def cached_call(self, request: Request, key: str, *other_keys: str) -> Call:
        """A call for the cache. A reply under one of the other keys, or without `dependencies`, stands."""
        newest = [key + self._dependencies] if self._dependencies else []
        return Call(self.name, request, keys=[*newest, key, *other_keys])

    def logged_reply(self, request: Request, response: Mapping[str, Any]) -> Reply:
        """A logged chat completion as its own reply. Tokens that the log does not count go by the length."""
        text = answer_in(response)
        reply = self.client.logged_reply(response) or Reply(Answer(text))
        guess = Tokens(tokens_in(request), len(text) / _CHARACTERS_IN_A_TOKEN)
        return replace(reply, tokens=reply.tokens or guess)

    def given(self, request: Request, reply: Reply) -> Answer:
        """The answer as the member gave it."""
        return reply.content if isinstance(reply.content, Answer) else self.client.answer(request, reply)

    @cached_property
    def _dependencies(self) -> str:
        """An ending for its keys and for the digest of its parameters; empty if it has none."""
        return f"+{digest_of_document(self.client.dependencies)[:8]}" if self.client.dependencies else ""

    def setup(self, *, is_timed: bool, check: str, examples: Iterable[str] = ()) -> CallSetup:
        """How it is called, for a saved ensemble to tell if that changes."""
        prompt = [self._system or None, self.template.text] if self.template else None
        return CallSetup(
            model=self.client.model,
            prompt=digest_of_document(prompt)[:8],
            parameters=digest_of_document([self.connector.kind, self.client.parameters])[:8]
            + self._dependencies,
            labels=digest_of_document(sorted(self.labels or ()))[:8],
            is_timed=is_timed,
            check=check,
            examples=list(examples),
            goes_by_time=self.goes_by_time,
        )

    async def attempt(self, request: Request) -> Reply:
        """One attempt, within `timeout`. It raises only `CallError`."""
        try:
            async with asyncio.timeout(self.connector.timeout):
                return await self.open_ended_attempt(request, None)
        except TimeoutError:
            raise self.timeout_error() from None

    async def open_ended_attempt(self, request: Request, forward: Forward | None) -> Reply:
        """The same without a time limit, for a caller that has a deadline of its own."""
        started = time.perf_counter()
        try:
            reply = await (self.client.stream(request, forward) if forward else self.client.call(request))
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None
            raise self._as_call_error(error) from None
        seconds = time.perf_counter() - started if reply.seconds is None else float(reply.seconds)
        try:
            cost = _stated_cost(reply.cost)
            # A completion is JSON already, and its log probabilities are slow to copy.
            is_json = reply.completion is not None and reply.content is reply.completion["choices"][0]
            content = reply.content if is_json else plain(reply.content)
            samples = [replace(sample, seconds=seconds) for sample in reply.samples[: request.samples]]
            # Spelt out, since `replace` is slow.
            return Reply(
                content, reply.tokens, cost, seconds, reply.problem, reply.completion, reply.billing, samples
            )
        except (TypeError, RecursionError) as error:
            summary = "its answer cannot be kept"
            message = f"{summary}: {self._redacted(error)}"
            raise CallError(message, summary=summary, transient=False, maybe_billed=True) from None

    def timeout_error(self) -> CallError:
        cause = f"no reply within {self.connector.timeout:g} s"
        return CallError(cause, kind="timeout", summary=cause, maybe_billed=True)

    def answer(self, request: Request, reply: Reply, *, whole: bool) -> Answer:
        """The reply's answer, in the one form in which it is recorded, served and logged.

        It is a vote, or with `whole` it stays as it is: for a judge, or for a rule learned from scores.
        """
        try:
            answer = self.given(request, reply)
            if reply.problem == "refused":
                # A safety refusal of free text is an answer, marked so that nobody is asked after it.
                answer = Answer() if self.labels else Answer(f"{REFUSED} {as_text(answer.label)}".strip())
            if self.labels or answer.probabilities or not whole:
                answer = self._as_usual_vote(answer) or self._as_vote(answer)
            return self._as_whole(answer) if whole else answer
        except VotesackError as error:
            message = self._redacted(error)
            raise CallError(message, summary="its reply is no answer", transient=False) from None

    def is_timed(self, reply: Reply) -> bool:
        """Whether the reply's cost is its time, since neither it nor the member has a price."""
        return reply.cost is None and not self.has_price

    def bill(self, reply: Reply) -> float | None:
        """The reply's price. None if it is timed, or lacks the count of tokens that its price needs."""
        connector = self.connector
        if reply.cost is not None:
            return reply.cost
        if connector.cost_per_second is not None:
            return connector.cost_per_second * (reply.seconds or 0)
        if connector.input_per_million is None or reply.tokens is None:
            return connector.cost and connector.cost * (len(reply.samples) or 1)
        read, written, cached = reply.tokens
        return bill(read, written, min(cached, read), connector.token_prices(reply)) / 1e6

    def cost_bound(self, request: Request) -> float:
        """The most that an attempt can cost; infinite if that is not known. Without a price, it is free."""
        connector = self.connector
        if connector.input_per_million is None:
            return request.samples * (connector.cost or (connector.cost_per_second or 0) * connector.timeout)
        prices = connector.token_prices(None)
        read, written, _ = self.client.most_tokens(request) or Tokens(math.inf, math.inf)
        sides = ((read, max(prices.read, prices.cached)), (written, prices.written))
        return sum(count * price for count, price in sides if price) / 1e6

    def _as_usual_vote(self, answer: Answer) -> Answer | None:
        """What `_as_vote` gives, from a cache, for a short text with at most a confidence; or else None."""
        label, confidence = answer.label, answer.confidence
        is_short_text = type(label) is str and len(label) <= _LONGEST_LABEL
        is_plain = confidence is None or (type(confidence) is float and confidence == confidence)
        if not (is_short_text and is_plain and answer.probabilities is None and answer.cost is None):
            return None
        if (vote := self._vote_for(label)) == label:
            return answer
        return Answer() if vote is None else Answer(vote, confidence)

    def _as_vote(self, answer: Answer) -> Answer:
        """The answer as a table will give it back. One that is none of the `labels` is none at all."""
        labels = self.labels or ()
        codes = LabelCodes(
            labels, serving=True, respelling=loose_form if labels else None, closed=bool(labels)
        )
        if not labels and isinstance(answer.label, dict | list) and not _is_one_value(answer.label):
            answer = replace(answer, label=as_text(answer.label))
        answer = answer_of(self.name, answer, codes)
        if answer.label is None:
            return Answer()
        chances = {storable(label): chance for label, chance in (answer.probabilities or {}).items() if label}
        if len(chances) == len(labels) and (total := sum(chances.values())):
            # What is left could belong to no other label.
            chances = {label: chance / total for label, chance in chances.items()}
        return Answer(storable(answer.label), answer.confidence, chances or None)

    def _as_whole(self, answer: Answer) -> Answer:
        """The answer as it is. Scores go with confidences, so the highest probability stands in for one."""
        if is_no_answer(answer.label):
            return Answer()
        confidence = answer_of(self.name, answer, None, whole=True).confidence
        if confidence is None and answer.probabilities:
            confidence = max(answer.probabilities.values())
        return Answer(answer.label, confidence)

    def _as_call_error(self, error: BaseException) -> CallError:
        if isinstance(error, CallError):
            failure = error
        elif isinstance(error, VotesackError):
            failure = CallError(str(error), kind="misconfigured", transient=False, fatal=True)
        else:
            name = type(error).__name__
            failure = CallError(f"{name}: {error}", summary=name, maybe_billed=True)
        failure.args = (self._redacted(failure),)
        return failure

    def _redacted(self, error: BaseException) -> str:
        """The message on one short line, without any key, or the value of a variable named like a secret."""
        text = str(error)
        by_name = (value for variable, value in os.environ.items() if _HOLDS_A_SECRET.search(variable))
        for secret in sorted(map(str.strip, {*self._secrets, *by_name}), key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "[key]")
        return printable(" ".join(text.split())[:_LONGEST_CAUSE])


def tokens_in(request: Request) -> float:
    """An estimate of the request's tokens, from the length of its text, its tools and its schema."""
    texts = [*map(text_in, request.messages), *map(as_text, request.options.values())]
    return sum(_TOKENS_AROUND_A_TURN + len(text) / _CHARACTERS_IN_A_TOKEN for text in texts)


def _secrets_in(value: Any, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, part in value.items():
            yield from _secrets_in(part, is_secret=is_secret or bool(_HOLDS_A_SECRET.search(str(name))))
    elif isinstance(value, list):
        for part in value:
            yield from _secrets_in(part, is_secret=is_secret)
    elif isinstance(value, str) and is_secret:
        yield value.removeprefix("Bearer ")
    elif isinstance(value, str) and value.startswith("http"):
        yield from _IN_AN_ADDRESS.findall(value)


def _is_one_value(label: Any) -> bool:
    return isinstance(label, list) and len(label) == 1 and not isinstance(label[0], dict | list)


def _stated_cost(given: Any) -> float | None:
    if given is not None and not (isinstance(given, Real | Decimal) and 0 <= float(given) < math.inf):
        raise TypeError(f"its cost should be 0 or more, not {quoted(given)}")
    return None if given is None else float(given)


def digest_of_document(document: Any) -> str:
    return hashlib.sha256(_in_one_spelling(document).encode()).hexdigest()[:32]
