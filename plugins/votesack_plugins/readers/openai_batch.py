"""The files of OpenAI's batch API, for chat completions, completions and responses. vLLM writes them too."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import votesack
from votesack import plugin
from votesack_plugins import chat


class OpenAIBatch(plugin.Reader):
    """A batch's output, joined by `custom_id`. Its input file, if that is given too, adds the prompts."""

    kind: Literal["openai-batch"] = "openai-batch"
    survives_fork: ClassVar[bool] = True

    def claims(self, file: plugin.LogFile) -> bool:
        first = next(file.records(), {}) if file.suffix == ".jsonl" else {}
        if "custom_id" not in first:
            return False
        response = first.get("response")
        is_output = "body" in response if isinstance(response, dict) else not response and first.get("error")
        return bool(is_output) or {"url", "body"} <= first.keys()

    def read(self, file: plugin.LogFile) -> Iterator[plugin.Entry]:
        if "url" in next(file.records()):
            yield from map(_request, file.records())
            return
        # A request that failed does not say which model it was for.
        usual = next(filter(None, map(_body, file.records())), None)
        setups: dict[tuple[Any, ...], plugin.Setup] = {}
        for record in file.records():
            body = _body(record)
            about = body or usual or {}
            variant = about.get("temperature"), (about.get("reasoning") or {}).get("effort")
            if variant not in setups:
                # A chat completion does not repeat its request's settings, so only the file tells them apart.
                settings = {"temperature": variant[0], "reasoning_effort": variant[1]}
                settings |= {"folder": file.path.absolute().parent.name, "file": file.stem}
                setups[variant] = plugin.Setup(settings, confidence=chat.SUMMED_LOG_PROBABILITIES)
            tokens = chat.tokens_in((body or {}).get("usage") or {})
            yield plugin.Entry(
                (about.get("model") or file.stem) if about else None,
                record["custom_id"],
                _answer(body) if body else votesack.Answer(),
                tokens=tokens if any(tokens) else None,
                failed=body is None,
                setup=setups[variant],
            )


def _request(record: dict[str, Any]) -> plugin.Entry:
    body = record["body"]
    prompt = chat.prompt_of(body.get("messages") or body.get("input") or body.get("prompt"))
    return plugin.Entry(None, record["custom_id"], votesack.Answer(), inputs={"prompt": prompt})


def _body(record: dict[str, Any]) -> dict[str, Any] | None:
    """The body of a response. None if the request failed."""
    response = record.get("response") or {}
    body = response.get("body") or {}
    has_failed = record.get("error") or response.get("status_code", 200) != 200 or body.get("error")
    return None if has_failed or not body else body


def _answer(body: dict[str, Any]) -> votesack.Answer:
    """A refusal is no answer. Calls of tools with no text are passed on as they are, and so are no label."""
    if "output" in body:
        parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
        called = [item for item in body["output"] if item["type"] == "function_call"]
        tokens = [token for part in parts for token in part.get("logprobs") or ()]
        choice: Any = {"message": {"content": parts, "tool_calls": called}, "logprobs": {"content": tokens}}
    else:
        choice = body["choices"][0]
    message = choice.get("message") or choice
    text, calls = chat.without_thinking(chat.text_of(message)), message.get("tool_calls") or []
    return votesack.Answer(
        chat.with_tool_calls(text, calls) if text else calls or None, chat.log_probability(choice)
    )
