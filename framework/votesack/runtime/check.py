"""What an answer must pass to count, in recording and serving alike.

It must be in the config's format, fit the request's JSON schema, and pass the user's own function. None of
that is cached, so changing it pays for no call again.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from pydantic_core import from_json

from votesack import defaults
from votesack.data.answer import Answer, is_refusal
from votesack.data.call import Call, CallError, Request
from votesack.data.text import digest_of, reply_text
from votesack.plugin.answer_format import AnswerFormat, Matching
from votesack.runtime.member import Member, ModelsConfig

NOT_IN_FORMAT = "is not in the format that `match` names"
NOT_IN_SCHEMA = "does not fit the request's JSON schema"
REJECTED = "was rejected by the check"
CHECK_FAILED = "could not be checked"


class _Function(Member):
    is_judge = True


class Check:
    """The config's demands on an answer. All its members share one.

    Attributes:
        digest: Of those demands, for a saved ensemble to tell if they change. Empty if there are none.
    """

    def __init__(self, config: ModelsConfig, folder: Path, report: Callable[[CallError], None]) -> None:
        """`report` hears of each time that the function raises or hangs."""
        self.spec = config.match
        self.matching = Matching(config.match)
        self._report = report
        self._function = None
        demands: list[Any] = [config.match] if self.matching.extracts else []
        if config.check:
            self._function = _Function("check", config.model_copy(update={"labels": None}), folder)
            demands += [self._function.client.parameters, self._function.client.dependencies]
        self.digest = digest_of(json.dumps(demands))[-8:] if demands else ""

    def may_reject(self, request: Request) -> bool:
        return bool(self.digest or (request.options and _schema_of(request) is not None))

    async def apply(self, member: Member, call: Call) -> None:
        """Blank the call's answer, with an objection, unless it passes. It may get a new confidence."""
        label = call.answer.label
        if label is None or is_refusal(label):
            return
        if self.matching.extracts and not self.matching.label(label):
            call.objection = NOT_IN_FORMAT
        elif not _fits_the_schema(member, call):
            call.objection = NOT_IN_SCHEMA
        elif self._function:
            call.objection = await self._objection_of(self._function, call)
        if call.objection:
            call.answer = Answer()

    async def close(self) -> None:
        if self._function:
            await self._function.client.close()

    async def _objection_of(self, function: Member, call: Call) -> str | None:
        text = reply_text(call.answer.label)
        if self.matching.format and self.matching.extracts:
            text = self.matching.format.answer_in(text) or text
        request = Request(call.request.row, judged=text)
        try:
            verdict = function.client.answer(request, await function.attempt(request)).label
        except CallError as error:
            self._report(error)
            return f"{CHECK_FAILED} ({error.summary})"
        if type(verdict) in (int, float):
            call.answer = replace(call.answer, confidence=float(verdict))
            return None
        if not isinstance(verdict, bool | None):
            self._report(CallError(problem := "it should return true, false or a number", summary=problem))
            return f"{CHECK_FAILED} ({problem})"
        return None if verdict else REJECTED


def _schema_of(request: Request) -> Any:
    """The schema that `response_format` asks for, if any."""
    form = request.options.get("response_format")
    if not isinstance(form, dict) or form.get("type") not in ("json_object", "json_schema"):
        return None
    named = form.get("json_schema")
    return (named.get("schema") if isinstance(named, dict) else None) or form.get("schema") or {}


def _fits_the_schema(member: Member, call: Call) -> bool:
    """A call of a tool is no answer to the schema, and so passes."""
    if (schema := _schema_of(call.request)) is None or call.reply is None:
        return True
    text = reply_text(member.given(replace(call.request, labels=None), call.reply).label)
    if {"tools", "functions"} & call.request.options.keys() and AnswerFormat.of(
        defaults.FORMAT_FOR_CALLS
    ).recognises(text):
        return True
    try:
        # The client will parse the whole reply, so fences and prose count against it.
        return _validator(json.dumps(schema))(from_json(text, allow_inf_nan=False))
    except ValueError:
        return False


@lru_cache(maxsize=256)
def _validator(schema: str) -> Callable[[Any], bool]:
    """Clients write the schemas, so no address in one is fetched, and no pattern can take long."""
    import jsonschema_rs

    try:
        built = jsonschema_rs.validator_for(json.loads(schema), offline=True, validate_formats=False)
    except (ValueError, jsonschema_rs.ReferencingError):
        # It is for the member's server to refuse a schema that is not sound.
        return lambda _: True
    return cast(Callable[[Any], bool], built.is_valid)
