"""The results that `promptfoo eval --output results.json` writes."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import votesack
from votesack import plugin

_NAMING_THE_ANSWER = ("equals", "contains", "icontains", "starts-with")
_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_ERROR = 2


class Promptfoo(plugin.Reader):
    """The JSON results of promptfoo. A member is a provider, with its prompt if it has several."""

    kind: Literal["promptfoo"] = "promptfoo"
    truth: str | None = None
    """The test variable that holds the truth. The default is the value of an assertion such as `equals`."""

    def claims(self, file: plugin.LogFile) -> bool:
        if file.suffix != ".json" or not isinstance(file.document(), dict):
            return False
        return {"version", "results"} <= _summary(file.document()).keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        results = _summary(file.document())["results"]
        members = _members(results)
        for number, result in enumerate(results, 1):
            file.place = f"result {number}"
            test, response = result.get("testCase") or {}, result.get("response") or {}
            # Those that promptfoo adds, such as the number of the repeat, start with two underscores.
            given = test.get("vars") or result.get("vars") or {}
            variables = {name: value for name, value in given.items() if not name.startswith("__")}
            truth = variables[self.truth] if self.truth else _expected(result, variables, file)
            # `testIdx` is only a position, which repeats and filters shift.
            identity = json.dumps([variables, truth], sort_keys=True)
            usage = response.get("tokenUsage") or {}
            tokens = (usage.get("prompt") or 0, usage.get("completion") or 0)
            failed = result.get("failureReason") == _ERROR or response.get("output") is None
            yield plugin.Entry(
                members[result["promptIdx"]],
                f"test-{hashlib.sha256(identity.encode()).hexdigest()[:16]}",
                votesack.Answer(
                    None if failed else response["output"],
                    sum(response["logProbs"]) if response.get("logProbs") else None,
                    # Zero is what promptfoo writes for an unknown price, and for an answer from its cache.
                    cost=result.get("cost") or None,
                ),
                truth,
                correct=bool(result["success"]),
                repeat=result["testIdx"],
                tokens=tokens if any(tokens) else None,
                failed=failed,
            )


def _summary(document: dict[str, Any]) -> dict[str, Any]:
    """The command wraps what the library returns."""
    inner = document.get("results")
    return inner if isinstance(inner, dict) else document


def _members(results: list[dict[str, Any]]) -> dict[int, str]:
    """A name for each column of promptfoo's table, which is one provider with one prompt."""
    columns: dict[str, set[int]] = defaultdict(set)
    for result in results:
        columns[result["provider"].get("label") or result["provider"]["id"]].add(result["promptIdx"])
    return {
        column: f"{provider} #{number}" if len(own) > 1 else provider
        for provider, own in columns.items()
        for number, column in enumerate(sorted(own), 1)
    }


def _expected(result: dict[str, Any], variables: dict[str, Any], file: plugin.LogFile) -> Any:
    graded = (result.get("gradingResult") or {}).get("componentResults") or ()
    checks = (result.get("testCase") or {}).get("assert") or [part.get("assertion") or {} for part in graded]
    values = [check["value"] for kind in _NAMING_THE_ANSWER for check in checks if check.get("type") == kind]
    if not values or not isinstance(values[0], str):
        return next(iter(values), None)
    if values[0].startswith("file://") or re.search(r"\{[{%]", _VARIABLE.sub("", values[0])):
        raise file.mistake(
            f"the expected answer {values[0]!r:.80} is computed; name a variable in `reader.truth`"
        )
    return _VARIABLE.sub(lambda found: _as_rendered(variables[found[1]]), values[0])


def _as_rendered(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
