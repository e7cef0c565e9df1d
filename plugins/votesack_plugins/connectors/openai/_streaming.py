"""Passes a streamed completion on, chunk by chunk, and puts it together."""

from collections.abc import Mapping
from typing import Any

from votesack import plugin

# Servers repeat these in each chunk, whereas other text comes in pieces.
_REPEATED = ("role", "id", "type")


class Stream:
    """Chunks are held back until one says something, so that another member can still take over."""

    def __init__(self, forward: plugin.Forward) -> None:
        self._forward = forward
        self._held: list[Mapping[str, Any]] | None = []
        self._completion: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._pieces: dict[str, Any] = {}
        self._tokens: list[Any] = []

    def add(self, chunk: Mapping[str, Any]) -> None:
        self._completion |= {name: value for name, value in chunk.items() if value}
        if not chunk.get("choices"):
            return
        choice = chunk["choices"][0]
        delta = choice.get("delta") or {}
        self._choice |= {name: value for name, value in choice.items() if name != "delta" and value}
        self._tokens += (choice.get("logprobs") or {}).get("content") or ()
        _gather(self._pieces, delta)
        if self._held is None:
            self._forward(chunk)
            return
        self._held.append(chunk)
        if _says_something(delta):
            held, self._held = self._held, None
            for own in held:
                self._forward(own)

    @property
    def has_ending(self) -> bool:
        return "finish_reason" in self._choice

    def completion(self) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, **_joined(self._pieces)}
        if "tool_calls" in message:
            message["tool_calls"] = list(message["tool_calls"].values())
        logprobs = {"content": self._tokens} if self._tokens else None
        return self._completion | {"choices": [self._choice | {"message": message, "logprobs": logprobs}]}


def _says_something(delta: Mapping[str, Any]) -> bool:
    """Thinking counts, since a reader should see it as it comes. A refusal does not."""
    parts = (value for name, value in delta.items() if name not in ("role", "refusal"))
    return any(value.strip() if isinstance(value, str) else value for value in parts)


def _gather(pieces: dict[Any, Any], delta: Mapping[str, Any]) -> None:
    """Text is kept as a list of its pieces, and tool calls by their index."""
    for name, value in delta.items():
        if name == "tool_calls" and value:
            calls = pieces.setdefault(name, {})
            for call in value:
                _gather(calls.setdefault(call.get("index", len(calls)), {}), call)
        elif isinstance(value, Mapping):
            _gather(pieces.setdefault(name, {}), value)
        elif isinstance(value, str) and name in _REPEATED:
            pieces.setdefault(name, [value])
        elif isinstance(value, str):
            pieces.setdefault(name, []).append(value)


def _joined(pieces: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: _joined(own) if isinstance(own, dict) else "".join(own) for name, own in pieces.items()}
