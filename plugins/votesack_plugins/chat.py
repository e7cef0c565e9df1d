"""What logs and live replies hold alike: messages, thinking, log probabilities, and counts of tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from votesack.plugin import Tokens

SUMMED_LOG_PROBABILITIES = "the sum of its tokens' log probabilities"
THINKING_PARTS = ("thinking", "reasoning", "redacted_thinking", "reasoning_text")

_NAME = r"(?:\w+:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
# As in <think>, <seed:think>, [THINK] and ◁think▷; then special tokens, and gpt-oss's and Gemma's channels.
_THINKING_TAG = re.compile(
    rf"(?P<opens>[<◁]{_NAME}[>▷]|(?-i:\[THINK\])|<\|(?:begin_of_|start_)?{_NAME}\|>"
    r"|(?:<\|start\|>assistant)?<\|channel\|?>(?:analysis|thought))"
    rf"|[<◁]/{_NAME}[>▷]|\[/THINK\]|<\|(?:end_of_|end_|/){_NAME}\|>|<channel\|>|assistantfinal"
    r"|(?:<\|end\|>\s*)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    re.I,
)
# Far quicker to look for than the tags.
_IN_EVERY_TAG = ("<", "◁", "THINK]", "[/", "assistantfinal")
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
# Some servers show a tokenizer's own marks for a space and a line end.
_MARKS = str.maketrans("▁ĠĊ", "  \n")


def text_of(content: Any) -> str:
    """The text of messages or their parts, without images, thinking, or ids that differ from run to run."""
    if isinstance(content, dict):
        if content.get("type") in THINKING_PARTS:
            return ""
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


def without_thinking(text: str) -> str:
    """What a model says beside its thinking. A tag that it only talks about stays."""
    if not any(map(text.__contains__, _IN_EVERY_TAG)):
        return text
    kept, start, is_thinking = [], 0, False
    code = None
    for tag in _THINKING_TAG.finditer(text):
        if is_thinking:
            is_thinking = bool(tag["opens"])
            start = start if is_thinking else tag.end()
            continue
        code = code or _CODE.sub(lambda found: "`" * len(found[0]), text)
        if code[tag.start()] == "`":
            continue
        if tag["opens"] and text[max(start, tag.start() - 80) : tag.start()].rstrip(" \t")[-1:] in ("", "\n"):
            kept.append(text[start : tag.start()])
            is_thinking = True
        elif not (tag["opens"] or kept) and _ends_unopened_thinking(text, tag):
            kept, start = [""], tag.end()
    if not kept:
        return text
    return "".join(kept if is_thinking else [*kept, text[start:]]).strip()


def _ends_unopened_thinking(text: str, tag: re.Match[str]) -> bool:
    """Whether this tag ends thinking that a template opened. In prose, it would stand like a word."""
    before, after = text[max(0, tag.start() - 80) : tag.start()], text[tag.end() : tag.end() + 1]
    is_like_a_word = re.search(r"[\w,:] \Z|[\"'“‘(]\Z", before) and re.match(r"[ .,;:)\"'”’]|\Z", after)
    return not (is_like_a_word or re.search("reasoning|scratchpad", tag[0], re.I))


def log_probability(choice: Mapping[str, Any]) -> float | None:
    """The log probability of a choice's answer. None if its tokens cannot be told from thinking."""
    if not (tokens := (choice.get("logprobs") or {}).get("content")):
        return None
    message = choice.get("message") or {}
    pieces = [bytes_of(token) if "token" in token else b"" for token in tokens]
    spelt, text = b"".join(pieces).decode(errors="surrogateescape"), text_of(message)
    content = message.get("content")
    has_thought = (
        any(map(message.get, ("reasoning", "reasoning_content")))
        or (isinstance(content, list) and any(part.get("type") in THINKING_PARTS for part in content))
        or any(without_thinking(form) != form for form in (text, spelt))
    )
    if has_thought:
        answer = (without_thinking(text) or without_thinking(spelt)).strip()
        if not answer or (start := spelt.rfind(answer)) < 0:
            return None
        ends = (token_at(pieces, spelt, place) for place in (start, start + len(answer) - 1))
        tokens = tokens[next(ends) : next(ends) + 1]
    return float(sum(token["logprob"] for token in tokens))


def bytes_of(token: Mapping[str, Any]) -> bytes:
    """A token's bytes. It may be part of a character, which its text cannot show."""
    if token.get("bytes"):
        return bytes(list(token["bytes"]))
    return str(token["token"]).translate(_MARKS).encode(errors="replace")


def token_at(pieces: Sequence[bytes], spelt: str, place: int) -> int:
    """Which of the tokens' bytes hold the character at this place of the text that they spell."""
    before = len(spelt[:place].encode(errors="surrogateescape"))
    return sum(end <= before for end in accumulate(map(len, pieces)))


def with_tool_calls(text: str, calls: Sequence[Any]) -> str:
    """A reply's answer. Two replies with the same words are not the same if their calls differ."""
    return "\n".join(filter(None, [text.strip(), json.dumps(calls, ensure_ascii=False)])) if calls else text


def tokens_in(usage: Mapping[str, Any]) -> Tokens:
    """The counts in the `usage` of OpenAI's chat completions, or of its responses."""
    read, written = ("prompt", "completion") if "prompt_tokens" in usage else ("input", "output")
    cached = (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens")
    cached = cached or usage.get("prompt_cache_hit_tokens") or usage.get("cache_read_input_tokens") or 0
    counted, in_cache = usage.get(f"{read}_tokens") or 0, cached + cache_writes_in(usage)[0]
    # Anthropic counts its cache apart from other input, and some proxies pass that on.
    is_anthropics = not usage.keys().isdisjoint(["cache_read_input_tokens", "cache_creation_input_tokens"])
    tokens = tokens_of(
        counted,
        usage.get(f"{written}_tokens") or 0,
        cached=in_cache,
        thinking=(usage.get(f"{written}_tokens_details") or {}).get("reasoning_tokens") or 0,
        total=usage.get("total_tokens") or 0,
        cache_is_apart=is_anthropics and read == "input",
    )
    is_short = is_anthropics and tokens.read < in_cache
    return Tokens(counted + in_cache if is_short else tokens.read, tokens.written, cached)


def cache_writes_in(usage: Mapping[str, Any]) -> tuple[float, float]:
    """The tokens that were written to the provider's cache, and those of them that stay for an hour."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    writes = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens") or 0
    by_lifetime = usage.get("cache_creation") or details.get("cache_creation_token_details") or {}
    return writes, by_lifetime.get("ephemeral_1h_input_tokens") or 0


def tokens_of(
    read: float, written: float, *, cached: float, thinking: float, total: float, cache_is_apart: bool = False
) -> Tokens:
    """A call's tokens, read in the way that comes nearest to `total`.

    Providers, and versions of one tool, differ on whether `read` has the cached tokens, and `written` those
    of thinking. `cache_is_apart` is what to expect.
    """
    if not thinking and (surplus := total - read - written) != cached:
        # Some servers count thinking only in the total.
        thinking = max(0, surplus - cached * cache_is_apart)
    reads = [read + cached, read] if cache_is_apart or cached > read else [read, read + cached]
    writes = [written + thinking, written] if thinking > written else [written, written + thinking]
    if not total or total == reads[0] + writes[0]:
        return Tokens(reads[0], writes[0], cached)
    readings = [Tokens(all_read, all_written, cached) for all_read in reads for all_written in writes]
    return min(readings, key=lambda tokens: abs(tokens.read + tokens.written - total))
