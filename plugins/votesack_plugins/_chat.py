"""What logs and live replies hold alike: messages, log probabilities, and counts of tokens."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from votesack.plugin import Tokens

SUMMED_LOG_PROBABILITIES = "the sum of its tokens' log probabilities"


def text_of(content: Any) -> str:
    """Of messages or their parts, without images, thinking, or the ids that differ from run to run."""
    if isinstance(content, dict):
        return text_of(content.get("content") or content.get("text"))
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    return "" if content is None else str(content)


def prompt_of(request: Any) -> str:
    """The text itself or, of a chat, the user's last message. Tools log some chats as JSON text."""
    if isinstance(request, str):
        if request.startswith("[") and '"role"' in request:
            with suppress(ValueError, RecursionError):
                return prompt_of(json.loads(request))
        return request
    if not isinstance(request, list):
        return text_of(request)
    if len(request) == 1 and isinstance(request[0], str):
        return prompt_of(request[0])
    asked = [message for message in request if isinstance(message, dict) and message.get("role") == "user"]
    return text_of(asked[-1] if asked else request)


def category_of(fields: Mapping[str, Any]) -> str:
    value = fields.get("category", fields.get("subject"))
    return "" if value is None or isinstance(value, list | dict) else str(value)


def log_probability(choice: Mapping[str, Any]) -> float | None:
    """Of one choice of a chat completion."""
    tokens = (choice.get("logprobs") or {}).get("content")
    return sum(token["logprob"] for token in tokens) if tokens else None


def tokens_in(usage: Mapping[str, Any]) -> Tokens:
    """From the `usage` of OpenAI's chat completions, or of its responses."""
    read, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    cached = (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens")
    return tokens_of(
        usage.get(f"{read}_tokens") or 0,
        usage.get(f"{written}_tokens") or 0,
        cached=cached or usage.get("prompt_cache_hit_tokens") or 0,
        thinking=(usage.get(f"{written}_tokens_details") or {}).get("reasoning_tokens") or 0,
        total=usage.get("total_tokens") or 0,
    )


def tokens_of(
    read: float, written: float, *, cached: float, thinking: float, total: float, cache_is_apart: bool = False
) -> Tokens:
    """Providers, and versions of one tool, differ on whether `read` has the cached tokens, and `written`
    those of thinking. The reading nearest to the total is right. `cache_is_apart` is what to expect.
    """
    if not thinking and (surplus := total - read - written) != cached:
        # Some servers count thinking only in the total.
        thinking = max(0, surplus - cached * cache_is_apart)
    reads = [read + cached, read] if cache_is_apart or cached > read else [read, read + cached]
    writes = [written + thinking, written] if thinking > written else [written, written + thinking]
    readings = [Tokens(all_read, all_written, cached) for all_read in reads for all_written in writes]
    return min(readings, key=lambda own: abs(own.read + own.written - total)) if total else readings[0]
