"""What the judge is asked about an answer, and what it said, as a score."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from votesack.data.answer import is_refusal
from votesack.data.call import Call, Request
from votesack.data.text import as_text, plain
from votesack.io.votes import MARKS
from votesack.runtime.member import JUDGED, Member, ModelsConfig
from votesack.runtime.rows import PROMPT, TRUTH, Row, Template, attachments_in, chat_in, text_in

_RUBRIC = "Rate the answer from 0, useless, to 10, perfect. Reply with the number alone."
_TEMPLATE = f"Question:\n{{prompt}}\n\nAnswer:\n{{{JUDGED}}}\n\n{_RUBRIC}"
_TEMPLATE_WITH_TRUTH = f"Question:\n{{prompt}}\n\nReference:\n{{truth}}\n\nAnswer:\n{{{JUDGED}}}\n\n{_RUBRIC}"
_REMINDER = "Give your verdict again, on the scale that was asked for, with no other words."

_MARKS = MARKS | {"correct": 1.0, "incorrect": 0.0}
_MARK = "|".join(_MARKS)
_NUMBER = r"\d+(?:\.\d+)?"
# A scale starts at 1, 0 or below, and does not count the parts of a reply.
_SCALE = re.compile(
    r"\b(?:scale|from|between|rate|rating|scor\w+|grade|give|number|integer)\b[^\d\n.]{0,40}?"
    rf"(?:(-\d+|[01](?:\.0)?)(?:,[^,\d]+,| \([^)\d]+\))? ?(?:to|and|-|–) ?|out of )({_NUMBER})\b"
    r"(?! (?:\w+ )?(?:sentence|word|line|paragraph|bullet|reason|example|step)s?\b)",
    re.I,
)
# A score that is no part of a word or of a range such as 6-7, and then perhaps what it is out of.
_SCORE = (
    rf"(?<![\w.-])(-?\d+(?:[.,]\d+)?(?:e[+-]?\d+)?|{_MARK})(?!\w|[.,-]\d)"
    rf"(?:[*\]]*\s*\(?(?:(?:/|(?:out )?of|von|sur|de|su|из)\s*({_NUMBER})|(%)))?"
)
_ANNOUNCEMENT = r"\[\[|<(?:score|rating)>\s*|\b(?:score|rating|grade|verdict)[*\"']*\s*(?:is|:|=)[\s*\"':]*"
_ANNOUNCED = re.compile(f"(?:{_ANNOUNCEMENT}){_SCORE}", re.I)
_ALONE = re.compile(rf"[^\w-]*{_SCORE}\W*", re.I)
_GIVEN = re.compile(
    rf"\bI(?: would|'d)? (?:give|rate) (?:it|this|the answer) (?:an? )?(?:\w+ of )?{_SCORE}", re.I
)
_FRACTION = re.compile(rf"[.:;!] [*(]*(?=[\d.]+/\d+\W*\Z){_SCORE}")
_OPENING_MARK = re.compile(rf"\W*({_MARK})()()[*\"']*[.,:;!]", re.I)
# Quoted text is ignored, unless it is only a score: a verdict may itself be in quotes.
_QUOTATION = re.compile(
    r"\"[^\"\n]*\"|“[^”\n]*”|„[^“\n]*“|«[^»\n]*»|`[^`\n]+`|(?<!\w)'[^'\n]*'(?!\w)|^>.*", re.M
)


class Scale(NamedTuple):
    lowest: float
    highest: float


class Grader(Member):
    """The judge. It is shown each answer beside all that its member saw, and its verdict is read as a score.

    Attributes:
        scale: The one that the judge's rubric asks for, if it names one.
    """

    is_judge = True

    def __init__(self, config: ModelsConfig, folder: Path, *, has_truth: bool) -> None:
        own = {"system": None, "template": _TEMPLATE_WITH_TRUTH if has_truth else _TEMPLATE, "labels": None}
        super().__init__("judge", config.model_copy(update=own), folder)
        self._usual_template = Template(config.template)
        self.scale = None
        if self.template:
            system = self.connector.system or ""
            asks_for_marks = not self.connector.template and re.search(r"\bpass\b.*\bfail\b", system, re.I)
            self.scale = _scale_in(system) or (None if asks_for_marks else _scale_in(self.template.text))

    def next_call(self, row: Row, member: Member, answer: Any, verdicts: Sequence[Any]) -> Call | None:
        """The judge's call about an answer, after these verdicts; None if there is no more to ask."""
        template = self.template
        # A model is reminded of the scale once.
        is_unclear = (
            len(verdicts) == 1 and verdicts[0] is not None and self.score(verdicts[0], answer) is None
        )
        if answer is None or (verdicts and not (template and is_unclear)):
            return None
        request = Request(Row(plain(row)), judged=answer)
        if template is None:
            return self.cached_call(request, self.key(request))

        def about(prompted: Row) -> Request:
            return self.chat_request(Row({TRUTH: "", **prompted, JUDGED: answer}), template, None)

        members_template, chat = member.template or self._usual_template, chat_in(row)
        seen = member.chat_request(row.without(TRUTH), members_template, chat)
        *messages, asking = about(Row({**row, PROMPT: _transcript(seen)})).messages
        if attachments := [part for message in seen.messages for part in attachments_in(message)]:
            asking = {**asking, "content": [{"type": "text", "text": asking["content"]}, *attachments]}
        messages.append(asking)
        for verdict in verdicts:
            messages.append({"role": "assistant", "content": as_text(verdict)})
            messages.append({"role": "user", "content": _REMINDER})
        request = replace(request, messages=messages)
        keys = [self.key(request)]
        # A stored cache may hold a verdict on the bare prompt. It stands if the judge missed no column.
        if not (verdicts or chat) and PROMPT in row and {*members_template.columns} <= {*template.columns}:
            keys.append(self.key(about(row)))
        return self.cached_call(request, *keys)

    def score(self, verdict: Any, answer: Any) -> float | None:
        return score_of(verdict, self.scale, as_text(answer))


def _scale_in(rubric: str) -> Scale | None:
    scales = {Scale(float(lowest or 0), float(highest)) for lowest, highest in _SCALE.findall(rubric)}
    return scale if len(scales) == 1 and (scale := scales.pop()).lowest < scale.highest else None


def _transcript(request: Request) -> str:
    """All that a member was sent, as text. A lone message is just its own text."""
    if len(request.messages) == 1 and not request.options:
        return text_in(request.messages[0])
    turns = [f"[{name}] {as_text(value)}" for name, value in request.options.items()]
    for message in request.messages:
        calls = message.get("tool_calls") or message.get("function_call")
        turns.append(f"[{message['role']}] {text_in(message)} {as_text(calls)}".rstrip())
    return "\n\n".join(turns)


def score_of(verdict: Any, scale: Scale | None = None, judged: str = "") -> float | None:
    """A number or a mark, on the scale if there is one; None unless it is clear which was meant."""
    if is_refusal(verdict):
        return None
    if isinstance(verdict, int | float):
        scores = {float(verdict)}
    else:
        scores = {_on_scale(scale, *found) for found in _clearest_in(as_text(verdict).strip(), judged, scale)}
    if len(scores) != 1 or not math.isfinite(score := scores.pop()):
        return None
    return score if scale is None or scale.lowest <= score <= scale.highest else None


def _on_scale(scale: Scale | None, spelt: str, out_of: str, percent: str) -> float:
    if (mark := _MARKS.get(spelt.lower())) is not None:
        return mark if scale is None else scale[int(mark)]
    score, whole = float(spelt.replace(",", ".")), 100 if percent else float(out_of or 0)
    if scale is None or not whole or whole == scale.highest:
        return score
    return scale.lowest + score / whole * (scale.highest - scale.lowest)


def _clearest_in(text: str, judged: str, scale: Scale | None) -> list[Any]:
    """The scores alone on the first or last line, announced as by "Score:", or last as in "2/10"; or a mark.

    An answer may grade itself, so what the judge quotes or repeats of it does not count.
    """
    with suppress(ValueError, RecursionError, AttributeError):
        # Of a verdict in JSON, only the fields that are bare scores count.
        fields = json.loads(text.removeprefix("```json").strip("`\n"))
        scores = (f"{name}: {value}" for name, value in fields.items() if _ALONE.fullmatch(as_text(value)))
        text = "\n".join(scores) or text
    lines = text.split("\n")
    alone = [found.groups("") for found in map(_ALONE.fullmatch, (lines[0], lines[-1])) if found]
    text = _QUOTATION.sub(lambda found: found[0] if re.fullmatch(r"\W*[\w./]*\W*", found[0]) else " ", text)
    is_all = _ANNOUNCED.fullmatch(text.strip("*.] "))
    stated = [
        found.groups("")
        for found in (*_ANNOUNCED.finditer(text), *_GIVEN.finditer(text), *_FRACTION.finditer(text))
        if is_all or found[0].casefold() not in judged.casefold()
    ]
    # "Correct, but it earns 5 of 10" is no pass.
    has_a_number = re.search(r"\d" if scale else r"\d ?(?:/|(?:out )?of) ?\d", text)
    mark = None if has_a_number else _OPENING_MARK.match(text)
    return [*alone, *stated] or ([mark.groups("")] if mark else [])
