"""The results that `promptfoo eval --output` writes, as JSON or JSON Lines."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import votesack
from votesack import plugin
from votesack_plugins.chat import SUMMED_LOG_PROBABILITIES, category_of, prompt_of, tokens_of

_NAMING_THE_ANSWER = ("equals", "contains", "icontains", "starts-with")
_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_ERROR = 2


class Promptfoo(plugin.Reader):
    """The results of promptfoo. A member is a provider, with its prompt if it has several."""

    kind: Literal["promptfoo"] = "promptfoo"
    survives_fork: ClassVar[bool] = True
    truth: str | None = None
    """The test variable that holds the truth. The default is the value of an assertion such as `equals`."""
    metric: str | None = None
    """`score`, or the `metric` of some assertions. By default, an answer passes or fails."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix == ".jsonl":
            return {"provider", "success", "promptIdx"} <= next(file.records(), {}).keys()
        if file.suffix != ".json" or not isinstance(file.document(), dict):
            return False
        return {"version", "results"} <= _summary(file.document()).keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        document: Any = {"results": list(file.records())} if file.suffix == ".jsonl" else file.document()
        results = _summary(document)["results"]
        members = _members(results, document.get("config") or {}, file)
        named = {name for result in results for name in result.get("namedScores") or ()}
        file.offers("metric", [self.metric] if self.metric else [], ["score", *named])
        if not self.metric and any(result.get("score") not in (0, 1, None) for result in results):
            file.notes.append("Took promptfoo's pass or fail; `reader.metric=score` takes its graded score.")
        for number, result in enumerate(results, 1):
            file.place = f"result {number}"
            yield self._entry(result, number, *members[_column(result)])

    def _entry(self, result: dict[str, Any], number: int, member: str, setup: plugin.Setup) -> plugin.Entry:
        test, response = result.get("testCase") or {}, result.get("response") or {}
        # Those that promptfoo adds, such as the number of the repeat, start with two underscores.
        given = test.get("vars") or result.get("vars") or {}
        variables = {name: value for name, value in given.items() if not name.startswith("__")}
        graded = (result.get("gradingResult") or {}).get("componentResults") or ()
        checks = test.get("assert") or [part.get("assertion") or {} for part in graded]
        truth = variables[self.truth] if self.truth else _expected(checks, variables)
        # `testIdx` is only a position, which repeats and filters shift.
        identity = json.dumps([variables, test.get("assert") if truth is None else truth], sort_keys=True)
        failed = result.get("failureReason") == _ERROR or response.get("output") is None
        scores = {"score": result.get("score"), **(result.get("namedScores") or {})}
        return plugin.Entry(
            member,
            f"test-{hashlib.sha256(identity.encode()).hexdigest()[:16]}",
            votesack.Answer(
                None if failed else response["output"],
                sum(response["logProbs"]) if response.get("logProbs") else None,
                # Zero is what promptfoo writes for an unknown price, and for an answer from its cache.
                cost=result.get("cost") or None,
            ),
            truth,
            correct=None if self.metric else bool(result["success"]),
            repeat=result.get("testIdx", number),
            tokens=_tokens(response.get("tokenUsage") or {}),
            failed=failed,
            score=scores.get(self.metric) if self.metric else None,
            inputs={
                "prompt": prompt_of((result.get("prompt") or {}).get("raw")),
                "category": category_of(test.get("metadata") or {}) or category_of(variables),
            },
            setup=setup,
            seconds=result["latencyMs"] / 1000
            if result.get("latencyMs") and not response.get("cached")
            else None,
        )


def _summary(document: dict[str, Any]) -> dict[str, Any]:
    """What the library returns, which the command wraps in a further object."""
    inner = document.get("results")
    return inner if isinstance(inner, dict) else document


def _column(result: dict[str, Any]) -> tuple[str, Any]:
    """A column of promptfoo's table is one provider with one prompt. Older versions do not number them."""
    provider = result["provider"].get("label") or result["provider"]["id"]
    return provider, result["promptIdx"] if "promptIdx" in result else _prompt_label(result)


def _prompt_label(result: dict[str, Any]) -> str:
    prompt = result.get("prompt") or {}
    return str(prompt.get("label") or prompt.get("display") or "")


def _members(
    results: list[dict[str, Any]], config: dict[str, Any], file: plugin.LogFile
) -> dict[tuple[str, Any], tuple[str, plugin.Setup]]:
    """The member's name and setup for each column of promptfoo's table."""
    prompts: dict[str, dict[Any, str]] = defaultdict(dict)
    for result in results:
        provider, column = _column(result)
        prompts[provider].setdefault(column, _prompt_label(result))
    configs = defaultdict(list)
    for declared in config["providers"] if isinstance(config.get("providers"), list) else ():
        described = declared if isinstance(declared, dict) else {"id": declared}
        configs[str(described.get("label") or described.get("id"))].append(described.get("config") or {})
    members = {}
    for provider, by_column in prompts.items():
        declared = configs[provider] or [{}]
        variants: dict[str, dict[str, Any]] = {}
        for turn, column in enumerate(sorted(by_column)):
            name = f"{provider} #{turn + 1}" if len(by_column) > 1 else provider
            # The columns go provider by provider, and within each prompt by prompt.
            variants[name] = {**declared[turn * len(declared) // len(by_column)], "prompt": by_column[column]}
            members[provider, column] = (
                name,
                plugin.Setup(variants[name], confidence=SUMMED_LOG_PROBABILITIES),
            )
        if len(variants) > 1:
            file.notes.append(_legend(provider, variants))
    return members


def _legend(provider: str, variants: dict[str, dict[str, Any]]) -> str:
    """A note on how a provider's members differ. Of texts it shows few, since a config may hold a key."""
    described = {name: repr(name) for name in variants}
    for key in dict.fromkeys(key for settings in variants.values() for key in settings):
        are_numbers = all(isinstance(settings.get(key, 0), int | float) for settings in variants.values())
        values = {name: repr(settings.get(key)) for name, settings in variants.items()}
        if len(set(values.values())) > 1 and (are_numbers or key in ("prompt", "reasoning_effort")):
            described = {name: f"{described[name]} {key}={value:.60}" for name, value in values.items()}
    return f"{provider!r} is several members: {'; '.join(described.values())}. A provider's `label` names it."


def _tokens(usage: dict[str, Any]) -> plugin.Tokens | None:
    if not (usage.get("prompt") or usage.get("completion")):
        return None
    # The field `cached` is about promptfoo's own cache, not the provider's.
    details = usage.get("completionDetails") or {}
    return tokens_of(
        usage.get("prompt") or 0,
        usage.get("completion") or 0,
        cached=details.get("cacheReadInputTokens") or 0,
        thinking=details.get("reasoning") or 0,
        total=usage.get("total") or 0,
    )


def _expected(checks: list[dict[str, Any]], variables: dict[str, Any]) -> Any:
    """The answer that an assertion names. None if none does, or if it is computed."""
    values = [check["value"] for kind in _NAMING_THE_ANSWER for check in checks if check.get("type") == kind]
    if not values or not isinstance(values[0], str):
        return next(iter(values), None)
    if values[0].startswith("file://") or re.search(r"\{[{%]", _VARIABLE.sub("", values[0])):
        return None
    rendered = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in variables.items()
    }
    return _VARIABLE.sub(lambda found: rendered.get(found[1], ""), values[0])
