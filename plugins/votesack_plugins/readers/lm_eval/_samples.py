"""One record of a file of samples, in the same form whichever version wrote it."""

import ast
import json
import marshal
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from votesack import plugin
from votesack_plugins._chat import category_of, prompt_of

_LONGEST_LIST = 100_000


class Samples(NamedTuple):
    """A file's records under one filter, as columns."""

    places: Sequence[str]
    doc_ids: Sequence[Any]
    questions: Sequence[Any]
    targets: Sequence[str]
    scores: Sequence[float | None]
    prompts: Sequence[str]
    categories: Sequence[str]
    outputs: Sequence[Any]
    """What the filter left of each reply; or for multiple choice, the log likelihoods."""
    texts: Sequence[Any]
    """Each whole reply; or the choices."""


def first_request(record: dict[str, Any]) -> list[Any]:
    """A prompt, and then the text whose likelihood is measured or the settings to generate with."""
    requests = record.get("arguments", [["", {}]])
    if isinstance(requests, dict):
        return [requests["gen_args_0"]["arg_0"], requests["gen_args_0"].get("arg_1")]
    return list(requests[0])


def has_choices(record: dict[str, Any], file: plugin.LogFile) -> bool:
    """Otherwise, the task generates text."""
    responses = record["filtered_resps"]
    is_likelihood = isinstance(responses[0], list) and not isinstance(first_request(record)[1], dict)
    if "word_perplexity" in record or (is_likelihood and len(responses) == 1):
        raise file.mistake(
            "the task measures the likelihood of a given text, so there is no answer; `reader.task` picks "
            "other tasks"
        )
    return is_likelihood


def row_of(record: dict[str, Any], place: str, metric: str, is_choice: bool) -> tuple[Any, ...]:
    """With an item for each column of `Samples`."""
    doc, score = record.get("doc"), record.get(metric)
    if isinstance(doc, dict):
        question, category = _checksum(doc), category_of(doc)
    else:
        question, category = doc or record.get("doc_hash", ""), ""
    output, text = _likelihoods_and_choices(record, metric) if is_choice else _answer_and_reply(record)
    return (
        place,
        record["doc_id"],
        question,
        str(record["target"]),
        None if score is None else float(score),
        prompt_of(first_request(record)[0]),
        category,
        output,
        text,
    )


def _checksum(doc: dict[str, Any]) -> int:
    """Whatever the order of its keys. Unless it holds further objects, marshal is far quicker than JSON."""
    content = marshal.dumps(sorted(doc.items()), 2)
    # Marshal, too, opens an object with a brace.
    return zlib.crc32(json.dumps(doc, sort_keys=True).encode() if b"{" in content else content)


def _answer_and_reply(record: dict[str, Any]) -> tuple[Any, Any]:
    """Where a request was repeated, the score is of no one reply, but of what the filter made of them all."""
    answer = record["filtered_resps"][0]
    while isinstance(answer, list):
        answer = answer[0] if answer else None
    return answer, replies[0] if len(replies := replies_in(record)) == 1 else answer


def replies_in(record: dict[str, Any]) -> list[Any]:
    return record["resps"][0] if "resps" in record else []


def _likelihoods_and_choices(record: dict[str, Any], metric: str) -> tuple[list[float], list[str]]:
    requests = record["arguments"]
    if isinstance(requests, dict):
        choices = [requests[key]["arg_1"] for key in _request_keys(len(requests))]
    else:
        choices = [request[1] for request in requests]
    likelihoods = [float(response[0]) for response in record["filtered_resps"]]
    if "acc_mutual_info" not in record:
        return likelihoods, choices
    # Mutual information asks for every choice a second time, without the question.
    count = len(choices) // 2
    return likelihoods if metric == "acc_mutual_info" else likelihoods[:count], choices[:count]


@cache
def _request_keys(count: int) -> list[str]:
    """A file whose keys were sorted has the tenth before the second."""
    return [f"gen_args_{place}" for place in range(count)]


def listed_in(target: str) -> list[str]:
    """The items of a target that is a list as Python prints it. Only literals are parsed; nothing is run."""
    if len(target) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [str(item) for item in ast.literal_eval(target)]
    return []
