"""One record of a file of samples, in the same form whichever version wrote it."""

import ast
import marshal
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from votesack import plugin
from votesack_plugins.readers._chat import category_of, prompt_of

_LONGEST_LIST = 100_000


class Sample(NamedTuple):
    place: str
    doc_id: str
    question: Any
    target: str
    score: float | None
    prompt: str
    category: str
    filter: str
    text: Any = None
    """What the filter left of the reply."""
    reply: Any = None
    continuations: tuple[str, ...] = ()
    log_likelihoods: tuple[float, ...] = ()


def requests_of(record: dict[str, Any]) -> list[list[Any]]:
    """Each is a prompt, and then the text whose likelihood is measured or the settings to generate with."""
    requests = record.get("arguments", [])
    return [[*request.values()] for request in requests.values()] if isinstance(requests, dict) else requests


def has_choices(record: dict[str, Any], file: plugin.LogFile) -> bool:
    """Otherwise, the task generates text."""
    responses = record["filtered_resps"]
    is_likelihood = isinstance(responses[0], list) and not isinstance(requests_of(record)[0][1], dict)
    if "word_perplexity" in record or (is_likelihood and len(responses) == 1):
        raise file.mistake(
            "the task measures the likelihood of a given text, so there is no answer; `reader.task` picks "
            "other tasks"
        )
    return is_likelihood


def sample_of(
    record: dict[str, Any], filter_name: str, metric: str | None, is_choice: bool, file: plugin.LogFile
) -> Sample:
    doc: Any = record.get("doc")
    requests, responses = requests_of(record), record["filtered_resps"]
    is_mapping, score = isinstance(doc, dict), record.get(metric or "")
    common = (
        file.place,
        str(record["doc_id"]),
        # Only a checksum is kept. This is several times quicker than hashing JSON.
        zlib.crc32(marshal.dumps(sorted(doc.items()), 2)) if is_mapping else doc or record.get("doc_hash"),
        str(record["target"]),
        None if score is None else float(score),
        prompt_of(requests[0][0]) if requests else "",
        category_of(doc) if is_mapping else "",
        filter_name,
    )
    if not is_choice:
        return Sample(*common, _first(responses), _first(record.get("resps") or responses))
    # Mutual information asks for every choice a second time, without the question.
    count = len(responses) // (2 if "acc_mutual_info" in record else 1)
    likelihoods = [
        float(response[0]) for response in responses[: None if metric == "acc_mutual_info" else count]
    ]
    return Sample(
        *common, None, None, tuple([request[1] for request in requests[:count]]), tuple(likelihoods)
    )


def _first(responses: Any) -> Any:
    """A request has a list of replies if it was repeated."""
    while isinstance(responses, list):
        responses = responses[0] if responses else None
    return responses


def listed_in(target: str) -> list[str]:
    """The items of a target that is a list as Python prints it. Only literals are parsed; nothing is run."""
    if target.startswith("[") and len(target) < _LONGEST_LIST:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return [str(item) for item in ast.literal_eval(target)]
    return []
