"""Keeps a conversation with its member, with no state but what the client sends back.

A turn such as "yes, continue" says nothing of the task, and a change of member loses the provider's prompt
cache. So the earlier turns are routed again, and the conversation's member is the most expensive that any
of them leads to. Only a cascade or a failure can lead higher than that, and such a reply carries a mark.
"""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from heapq import nlargest
from typing import Any

import numpy as np

from votesack.data.examples import Inputs, ticket_of
from votesack.data.samples import sample_in
from votesack.data.text import digest_of, words
from votesack.io.inputs import example_inputs
from votesack.plugin.rule import Ask, checked_step
from votesack.policy.service import Service
from votesack.runtime.rows import PROMPT, Chat, Message, Row, is_content, text_in

MARK = re.compile(r"_vs[0-9a-f]{6}\Z")
"""Ends the ids of a reply's tool calls, which all clients send back; or else is its `name`, which many do."""

# A turn with fewer bytes, such as "yes, continue", sets no task.
_SHORTEST_TASK = 24
# What an agent adds after a tool's result: a note in tags or brackets, or the tool's image without text.
_REMINDER = re.compile(r"\s*([<\[]|\Z)")
# Bounds a request's time. Of more turns, the longest count, so that few drop out as the conversation grows.
_MOST_TURNS = 64
# Each turn's lot is a hash of the opening, so fewer count after a very long one.
_MOST_HASHED = 4_000_000
_ROUTES_KEPT = 50_000
# A turn that stands with the same reply in so many recorded rows, and in this share of them, is an example.
_FEWEST_FOR_AN_EXAMPLE, _SHARE_FOR_AN_EXAMPLE = 5, 0.05


class Conversations:
    """Finds a conversation's member, for an ensemble that serves one member's answer whole."""

    def __init__(self, service: Service, examples: Collection[str]) -> None:
        """`examples` are those that `examples_in` found in the recording."""
        self._examples = examples
        self._policy = policy = service.policy
        # By cost, and among equals by mean score.
        costs, priority = policy.panel.costs, policy.panel.priority
        ranked = sorted(costs, key=lambda name: (costs[name], -priority.index(name)))
        # A conversation stays with a member, so its samples all stand for its first.
        firsts = {sample_in(name)[0]: name for name in reversed(priority)}
        self.rank = {name: ranked.index(firsts[sample_in(name)[0]]) for name in ranked}
        self._marked = {mark_of(name): firsts[sample_in(name)[0]] for name in ranked}
        self._reads_prompt = PROMPT in map(words, policy.input_featurizers) or policy.draws_lots
        # By a hash of the inputs. It only saves time: any worker finds the same.
        self._routes: dict[int, str] = {}

    def routed(self, chat: Chat, row: Row) -> str:
        """The member that the user's turns lead to. The row gives the other inputs."""
        opening, *later = tasks_in(chat, self._examples) if self._reads_prompt else [""]
        tasks = (turn for turn in later if len(turn.encode(errors="replace")) >= _SHORTEST_TASK)
        longest = nlargest(min(_MOST_TURNS, 1 + _MOST_HASHED // (1 + len(opening))), tasks, key=len)
        members = (self._first_asked(row, turn, opening) for turn in [opening, *longest])
        return max(members, key=self.rank.__getitem__)

    def marked(self, marks: Sequence[str]) -> list[str]:
        """The members with these marks. One of an earlier ensemble's may be gone."""
        return [self._marked[mark] for mark in marks if mark in self._marked]

    def _first_asked(self, row: Row, text: str, opening: str) -> str:
        """Whom the policy asks first about this text.

        Lots are drawn from the opening turn. With a new draw at each turn, any long conversation would end
        with the most expensive member.
        """
        featurizers = self._policy.input_featurizers
        others = repr([row.get(name) for name in featurizers if words(name) != PROMPT])
        if (key := hash((text, opening, others))) not in self._routes:
            given, first = (example_inputs({**row, PROMPT: own}, featurizers) for own in (text, opening))
            inputs = Inputs(given.columns, opening=first, tickets=np.array([ticket_of([opening])]))
            step = checked_step(
                self._policy.for_example(inputs) if self._reads_prompt or featurizers else self._policy, {}
            )
            if len(self._routes) >= _ROUTES_KEPT:
                self._routes.clear()
            names = step.names if isinstance(step, Ask) else self.rank
            self._routes[key] = min(names, key=self.rank.__getitem__)
        return self._routes[key]


def examples_in(chats: Sequence[Chat]) -> list[str]:
    """Digests of the turns that many requests repeat with the same reply, as few-shot prompts do."""
    counts = Counter(
        digest for chat in chats for digest in {_digest(*turn) for turn in _turns_in(chat) if turn[1]}
    )
    fewest = max(_FEWEST_FOR_AN_EXAMPLE, _SHARE_FOR_AN_EXAMPLE * len(chats))
    return sorted(digest for digest, count in counts.items() if count >= fewest)


def tasks_in(chat: Chat, examples: Collection[str]) -> list[str]:
    """The user's turns, without examples. A hard one would send every request to the expensive member."""
    *earlier, (last, _) = _turns_in(chat)
    return [*(task for task, reply in earlier if not examples or _digest(task, reply) not in examples), last]


def _turns_in(chat: Chat) -> list[tuple[str, str]]:
    """The user's last message before each reply, with the text of that reply. A reminder is no turn."""
    turns: list[tuple[str, str]] = []
    is_in_a_loop = is_unanswered = False
    for message in chat.messages:
        if message["role"] in ("assistant", "tool", "function"):
            if is_unanswered and is_content(message.get("content")):
                turns[-1] = (turns[-1][0], text_in(message))
            is_in_a_loop = message["role"] != "assistant"
            is_unanswered = False
        elif message["role"] == "user" and not (is_in_a_loop and turns and _REMINDER.match(text_in(message))):
            turns[len(turns) - is_unanswered :] = [(text_in(message), "")]
            is_unanswered = True
    return turns


def _digest(task: str, reply: str) -> str:
    return digest_of(f"{task}\n{reply}")


def mark_of(member: str) -> str:
    return f"_vs{zlib.crc32(member.encode()) % 16**6:06x}"


def with_mark(message: Mapping[str, Any], mark: str) -> dict[str, Any]:
    """A reply's message, or a chunk's delta, with the mark in each id of a call; or else in its `name`."""
    if calls := message.get("tool_calls"):
        marked = [{**call, "id": call["id"] + mark} if call.get("id") else call for call in calls]
        return {**message, "tool_calls": marked}
    return {**message, "name": mark} if message.get("role") else dict(message)


def without_marks(messages: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """The messages as their members wrote them, and the marks that they had."""
    marks: list[str] = []

    def unmarked(part: Any) -> Any:
        for field in ("name", "id", "tool_call_id") if isinstance(part, dict) else ():
            if isinstance(text := part.get(field), str) and (found := MARK.search(text)):
                marks.append(found[0])
                part = {**part, field: text.removesuffix(found[0])}
                if not part[field]:
                    del part[field]
        if isinstance(part, dict) and isinstance(part.get("tool_calls"), list):
            return {**part, "tool_calls": list(map(unmarked, part["tool_calls"]))}
        return part

    return list(map(unmarked, messages)), marks
