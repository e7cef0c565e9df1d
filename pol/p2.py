from edit import *
C="framework/votesack/"
names="plugin/rule plugin/vote policy/batches policy/calibration policy/drift policy/ensemble policy/evaluate policy/forms policy/intervals policy/parts policy/service policy/session selection/ensembles".split()
rule, vote, batches, calibration, drift, ensemble, evaluate, forms, intervals, parts, service, session, ensembles = (old(C+n+".py") for n in names)
def put(name, text): Path(C+name+".py").write_text(text.rstrip()+"\n")
def moved(module, *names): return "".join(f"from votesack.{module} import {n} as {n}  # MOVED\n" for n in names)

# ---------------------------------------------------------------- rule and vote
vote_rule = between(vote, "class Vote(Rule)", "class _VotePolicy")
vote_rule = sub(vote_rule, "        return _VotePolicy(self, panel)", "        return _VotePolicy(self, panel)",
  between(vote_rule, "    labels: Annotated", "    bias:"), "    labels: Annotated[list[_Label], Field(max_length=MOST_LABELS)] = Field(default=[])\n",
  between(vote_rule, "        rows: list[Sized]", "        if len(set"), "        tables = self.tables.values()\n        rows: list[Sized] = [self.bias, *tables, *(row for table in tables for row in table)]\n")
policy = between(vote, "class _VotePolicy")
policy = sub(policy, "        self._rule, self.labels = rule, rule.labels\n", "        self._rule = rule\n        self.labels = rule.labels\n",
  between(policy, "    def _tally(self)", "\n    @cached_property\n    def _single"), "    def _tally(self) -> \"_Count\":\n        return _Count(self._rule, self.panel)\n",
  "-> SingleTally:\n        return SingleTally(", "-> \"_SingleCount\":\n        return _SingleCount(",
  between(policy, "            yield sorted(", "\n    def predicted_cost"), "            price = {name: costs[name] ** power / strength[name] for name in costs}\n            yield sorted(self.panel.priority, key=price.__getitem__)\n",
  "/ 10**WEIGHT_DECIMALS", "/ _SCALE")
count = between(vote, "class Tally:", "# MERGED `Tally` for one")
count = sub(count, between(count, "class Tally:", "    def scores("), '''class _Count:
    """Counts a `Vote` on the first members' answers, and says whether the rest could change it.

        score[k] = bias[k] + Σ_m table_m[member m's answer, k]

    The leader is certain once its lead over each rival is more than the unasked members can take from it.
    Scores are whole numbers, so that ties are exact. Members stand in the order of asking. Answers are
    codes, of which the rule's own labels have the first.
    """

    def __init__(self, rule: Vote, panel: Panel) -> None:
        rank_of = {name: rank for rank, name in enumerate(panel.priority)}
        self.closed = rule.closed
        self.ties_lose = rule.ties == "lose"
        self.ranks = np.array([rank_of[name] for name in panel.order])
        self.weights = _whole([rule.weights[name] if rule.weights else 1 for name in panel.order])
        self.bias = _whole(rule.bias)
        known = self._known = len(rule.labels)
        # The last row is for an abstention or an unknown label, and adds nothing.
        self.tables = np.zeros((len(panel.order), known + 1, known), dtype=np.int64)
        if known:
            self.tables[:, :known] = _whole([rule.tables[name] for name in panel.order])

''', between(count, "        parts = [\n", "\n    def _outcome"), '''        starts = range(0, codes.shape[1] or 1, step)
        decisions, final = zip(*(self._outcome(codes[:, start : start + step]) for start in starts), strict=True)
        return np.concatenate(decisions), np.concatenate(final)
''', "(own == decision) * weight for own, weight", "(votes == decision) * weight for votes, weight")
single = between(vote, "class SingleTally", "MOST_LABELS = 256")
single = sub(single, between(single, "class SingleTally", "        self._best_rank_from"), '''class _SingleCount:
    """`_Count` for one example. Plain Python makes `decide` several times faster than arrays this small."""

    def __init__(self, tally: _Count, labels: Sequence[str]) -> None:
        self._labels = labels
        self._codes = {label: code for code, label in enumerate(labels)}
        self._closed = tally.closed
        self._ties_lose = tally.ties_lose
        self._ranks = tally.ranks.tolist()
        self._weights = tally.weights.tolist()
        self._bias = tally.bias.tolist()
        self._tables = tally.tables.tolist()
        self._swings = tally.worst_swings.tolist()
''', between(single, "                return (\n                    self._labels[leader]", "        if asked == nobody:\n            return None"),
 "                odds = [math.exp((score - top) / _SCALE) for score in scores[:known]]\n                return self._labels[leader], 1 / sum(odds), 0\n",
 between(single, "        *_, second, first = (", "        last = "), "        *_, second, first = sorted([-math.inf if self._closed else 0, *rivals] if len(rivals) == 1 else rivals)\n".replace("sorted([-math.inf if self._closed else 0, *rivals] if len(rivals) == 1 else rivals)", "sorted(rivals) if len(rivals) > 1 else (-math.inf if self._closed else 0, *rivals)"))
put("plugin/rule", '''"""The rule interface, and `vote`, the default rule.

Given the answers so far, a rule decides, or says whom to ask next. It does no I/O.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from operator import add
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from votesack.data.answer import Answer, Answers, Point
from votesack.data.examples import ABSTAIN, Inputs
''' + between(rule, "from votesack.data.types", "\n\n@dataclass") + '''
MOST_LABELS = 256
# A vote's weights count to four decimals.
_SCALE = 10**4
_CELLS_AT_ONCE = 1_000_000
_NEVER = -(2**60)

_Label = Annotated[str, Field(min_length=1)]
_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


''' + sub(between(rule, "@dataclass(frozen=True)\nclass Panel"),
  '"""A policy that asked twice would never end, and one that asked a stranger would pass the budget."""', '"""Its step. A policy that asked twice would never end, and one that asked a stranger would overspend."""',
  between(rule, "    if (\n        type(step) is Ask", "        raise VotesackError(\n            f\"{type(policy)"), '''    names = step.names if isinstance(step, Ask) else ()
    is_known = names[0] in policy.panel.costs if len(names) == 1 else 0 < len(names) == len(policy.panel.costs.keys() & names)
    if not (is_known and answers.keys().isdisjoint(names)):
'''.replace("    is_known = names[0] in policy.panel.costs if len(names) == 1 else 0 < len(names) == len(policy.panel.costs.keys() & names)\n    if not (is_known and", "    if not (0 < len(names) == len(policy.panel.costs.keys() & names) and"))
 + "\n\n" + vote_rule + policy + "\n\n" + count + single + '''def _whole(weights: object) -> Ints:
    return np.asarray(np.rint(np.asarray(weights, dtype=float) * _SCALE), dtype=np.int64)
''')
put("plugin/vote", moved("plugin.rule", "Vote"))
disc = old(C+"plugin/disc.py")
put("plugin/disc", sub(disc, '"""The rule `disc`, for point detectors."""', '"""The rule `disc`, for point detectors: points that fit one closed disc vote together."""', "# MERGED Spatial voting: points that fit one closed disc vote together.\n\n", ""))

# ---------------------------------------------------------------- calibration
put("policy/calibration", sub(calibration, "from votesack.policy.batches import Metered\n", "",
 "import Annotated, Self, cast", "import Annotated, Self, TypeAlias, cast",
 "_Figure = Annotated", 'Heard: TypeAlias = list[tuple[str, Ints, Ints]]\n"""A batch\'s questions in turn: the member, the rows, and the values that it answered."""\n\n_Figure = Annotated',
 between(calibration, "    def many(", "            term = "), '''    def many(self, verdicts: Verdicts, heard: Heard, labels: Sequence[str]) -> Floats:
        """`one` for each row. `labels` spell the codes."""
        scores = self.intercept + self.slope * _logits(verdicts)
        if self.by_label:
            scores += np.array([*(self.by_label.get(label, 0) for label in labels), 0])[verdicts.values]
        for name, rows, values in heard:
''',
 between(calibration, "    verdicts: Verdicts,\n    batch: Metered,", "    decisions = verdicts.values"), '''    verdicts: Verdicts, heard: Heard, truth: Ints, weights: Floats, members: Sequence[str], labels: Mapping[int, str]
) -> Calibration:
    """Fit it to a metered run. `labels` are a closed set by their codes, if there is one."""
''', "    sides = _sides(decisions, batch, members)\n", "    sides = _sides(decisions, heard, members)\n",
 "counts, classes, len(batch.labels))", "counts, classes)", "decisions: Ints, batch: Metered, members", "decisions: Ints, heard: Heard, members", "in batch.heard:", "in heard:",
 "    decisions: Ints, truth: Ints, weights: Floats, classes: Sequence[int], labels: int\n", "    decisions: Ints, truth: Ints, weights: Floats, classes: Sequence[int]\n",
 "    place = np.full(labels + 1, size)\n", "    # The last entry is for no decision.\n    place = np.full(max(int(decisions.max()), int(truth.max()), *classes) + 2, size)\n",
 between(calibration, "    return cast(\n"), "    smoothed /= smoothed.sum(axis=1, keepdims=True)\n    return cast(list[list[float]], smoothed.round(6).clip(1e-6).tolist())\n"))

# ---------------------------------------------------------------- service
decision = between(service, "@dataclass(frozen=True, slots=True)\nclass Decision", "\n    def __setstate__")
served = between(service, "    @property\n    def confidence(self) -> Floats:", "@dataclass(frozen=True, eq=False)\nclass Service")
served = sub(served, between(served, "    def decisions(self)", "    def _members"), '''    def decisions(self) -> list[Decision]:
        batch = self.batch
        asked: list[list[str]] = [[] for _ in range(batch.examples)]
        for name, rows, _ in batch.heard:
            for row in rows.tolist():
                asked[row].append(name)
        failed: list[list[str]] = [[] for _ in asked]
        problems: list[list[str]] = [[] for _ in asked]
        for row in set().union(*batch.failures.values(), *batch.problems.values()):
            failed[row] = [name for name in asked[row] if row in batch.failures.get(name, ())]
            problems[row] = [batch.problems[name][row] for name in asked[row] if row in batch.problems.get(name, ())]
        deferred, spent = self.deferred.tolist(), batch.spent.tolist()
        confidence = _listed(self.confidence, batch.examples)
        return list(map(Decision, self.labels(), confidence, deferred, asked, failed, spent, self._members(), problems))

''', "    def _members(self) -> list[str | None]:\n", '    def _members(self) -> list[str | None]:\n        """By row, the most accurate member that gave what is served."""\n',
 '"""Where a table does not have', '"""What is served. Where a table does not have'.replace("What is served. Where a table does not have", "Where a table does not have"))
svc = between(service, "@dataclass(frozen=True, eq=False)\nclass Service")
svc = sub(svc, '''class Service:
    policy: Policy
    """The rule's own. Drivers run `wrapped`."""
''', '''class Service:
    """An ensemble's policy, with all that surrounds it when it runs."""

    policy: Policy
''', between(svc, "        reads_details = self.policy.reads_details\n", "\n    @cached_property\n    def labels"), '''        options = {"reads_details": self.policy.reads_details, "warns": self.warns, "quotes": self.quotes}
        return {name: Screen(name, self.forms.get(name), self.valid, **options) for name in names}

    @cached_property
    def has_last_resort(self) -> bool:
        """A rule may have no way on from a member that always answered when it was recorded."""
        return self.quorum == 1 and self.least_confidence is None and not self.takes_points
''',
 between(svc, "    def as_it_is(", "    def probabilities("), '''    @cached_property
    def bare_answers(self) -> dict[str, Answer]:
        """An answer for each known label, in the order of their codes."""
        return {label: Answer(label) for label in (*self.labels, *(self.valid or ()))}

    def run(self, batch: Metered) -> Served:
        """Decide a batch, by the steps at the top of this module."""
        if self.refusals_stand:
            batch.let_refusals_stand()
        batch.metered |= self.quorum > 1 or self.least_confidence is not None
        verdicts = self.policy.run(batch)
        if self.quorum > 1:
            verdicts = self._with_quorum(batch, verdicts)
        elif self.has_last_resort:
            verdicts = self._with_last_resort(batch, verdicts)
        verdicts = replace(verdicts, confidence=self._confidence(batch, verdicts))
        if batch.refusals is not None:
            verdicts = replace(verdicts, values=np.where(batch.refusals < 0, verdicts.values, batch.refusals))
        if self.least_confidence is None:
            return Served(batch, verdicts, np.zeros(batch.examples, dtype=bool))
        is_sure = verdicts.confidence is not None and verdicts.confidence >= self.least_confidence
        return Served(batch, verdicts, ~(is_sure & ~batch.untested))

    def _with_quorum(self, batch: Metered, verdicts: Verdicts) -> Verdicts:
        missing = self.quorum - batch.answer_counts()
        for name in self.policy.panel.order:
            if (rows := batch.unasked(name, (missing > 0) & (verdicts.values != ABSTAIN))).size:
                missing[rows] -= batch.ask(name, rows).values != ABSTAIN
        return replace(verdicts, values=np.where(missing > 0, ABSTAIN, verdicts.values))

    def _with_last_resort(self, batch: Metered, verdicts: Verdicts) -> Verdicts:
        panel = self.policy.panel
        if not (rows := np.flatnonzero(verdicts.values == ABSTAIN)).size:
            return verdicts
        if not batch.metered:
            if all((batch.ask(name, rows).values == ABSTAIN).all() for name in panel.order):
                return verdicts
            # Only a metered run tells who was asked.
            batch.metered = True
            verdicts = self.policy.run(batch)
        is_open = (verdicts.values == ABSTAIN) & (batch.answer_counts() == 0)
        values = verdicts.values.astype(np.int32)
        confidence = None if verdicts.confidence is None else np.where(is_open, np.nan, verdicts.confidence)
        for name in panel.priority:
            if (rows := batch.unasked(name, is_open)).size:
                values[rows] = batch.ask(name, rows).values
                is_open[rows] = values[rows] == ABSTAIN
        return replace(verdicts, values=values, confidence=confidence)

    def _confidence(self, batch: Metered, verdicts: Verdicts) -> Floats | None:
        """It depends on who was asked, which only a metered batch tells. A refusal has none."""
        confidence = verdicts.confidence if batch.metered else None
        if batch.metered and self.calibration:
            confidence = self.calibration.many(verdicts, batch.heard, batch.labels)
        if confidence is None:
            return None
        is_decided = has_decision(verdicts.values) & (batch.refusals is None or batch.refusals < 0)
        return np.where(is_decided, confidence.round(CONFIDENCE_DECIMALS), np.nan)

''', "LabelCodes(self._known,", "LabelCodes(self.bare_answers,", "if not (self._known or", "if not (self.bare_answers or",
 between(svc, "            return partial(Recorded, self.policy, self.screens, points, None), None", "        coder = self.coder()\n        evidence"), "            return self._batches(points, None), None\n",
 between(svc, "        recorded = partial(Recorded, self.policy, self.screens, answers, coder)", "\n    def from_pool"), '''        refused = None if transcript.refused is None else dict(zip(names, transcript.refused, strict=True))
        batches = self._batches(answers, coder, inputs=transcript.inputs, whole=transcript.whole, refused=refused)
        return batches, transcript
''', "partial(Recorded, self.policy, self.screens, xy, None)", "self._batches(xy, None)",
 between(svc, "        recorded = partial(Recorded, self.policy, self.screens, inputs=", "        if pool.scores and (refused"), "        recorded = partial(self._batches, inputs=self._inputs_in(pool))\n",
 "partial(recorded, answers, replies.labels)", "recorded(answers, replies.labels)", "partial(recorded, answers, coder)", "recorded(answers, coder)",
 "    def _inputs_in(", '''    def _batches(self, answers: Mapping[str, Answers], labels: Labels, **parts: Any) -> Callable[..., Metered]:
        examples = len(next(iter(answers.values())).values)
        return partial(Metered, self.policy, self.screens, examples, labels, recorded=answers, **parts)

    def _inputs_in(''',
 '"""With the policy\'s inputs."""', '"""How to read a table for this ensemble: these options, and the policy\'s inputs."""',
 '"""For runs of our own, which serve nobody."""', '"""The same without warnings, for runs that serve nobody."""',
 '"""Of a log\'s column. It has a digest of the rule, whose summaries mean nothing to another."""', '"""The title of a log\'s column. It has the rule\'s digest, since a summary suits only that rule."""',
 '"""Of replies that are out of form."""', '"""Whether a reply that is out of form gives a warning."""',
 '"""Likewise for a pool\'s examples, with the truth in the batch\'s codes."""', '"""What makes a batch of the pool\'s examples, and their truth in the batch\'s codes."""')
put("policy/service", '''"""How an ensemble decides. `Service.run` takes these steps for a batch, and `Session` for one example.

1. The rule's policy asks members until it has a verdict. Each reply is held against its recorded form, and
   a safety refusal ends the decision.
2. Quorum: a label stands only once so many members have answered. Their further answers never change it.
3. Last resort: if the rule ended on nothing but blanks, the others are asked, the most accurate first.
4. The decision gets its calibrated confidence or, without a calibration, the rule's own.
5. A promise defers it if that confidence is too low, or if any reply was of a kind that was not tested.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from votesack.data.answer import Answer, Answers, Point
from votesack.data.examples import ABSTAIN, REFUSED, SUMMARY, Inputs, LabelCodes, Votes, form_of
from votesack.data.pool import Pool, Reading
from votesack.data.text import to_text
from votesack.data.types import Floats, Ints
''' + between(service, "from votesack.errors", "from votesack.plugin.rule") + '''from votesack.plugin.rule import Batch, Policy, Rule, Verdict, Verdicts
from votesack.policy.calibration import Calibration, Heard
from votesack.policy.forms import Flaw, Form, Screen

CONFIDENCE_DECIMALS = 9
"""Few enough that a session and a batch, which sum in different orders, give the same figure."""
_EXAMPLES_FOR = {"labels": "votes", "points": "points", "anything": "scores"}

Label: TypeAlias = str | Point | None
Labels: TypeAlias = Sequence[str] | LabelCodes | None
"""The labels that have codes so far; None for points."""


''' + decision + '''

class Metered(Batch):
    """A batch that keeps count of its questions. The answers are `recorded`, unless a subclass gets them.

    Attributes:
        failures: By member, the rows on which its call failed.
        problems: By member and row, a sentence for each reply that was out of form.
        untested: By row, whether any reply was of a kind that a promise does not cover.
        unusual: By member, how many of those replies were in form all the same.
        refusals: Where they stand: by row, the code of the safety refusal that ended it, or −1.
        whole: For a rule that takes anything: the answers themselves, by member and row, where known.
        refused: For such answers, whose codes do not show it: by member and row, which are refusals.
    """

    def __init__(
        self,
        policy: Policy,
        screens: Mapping[str, Screen],
        examples: int,
        labels: Labels,
        *,
        metered: bool,
        inputs: Inputs | None = None,
        recorded: Mapping[str, Answers] | None = None,
        whole: dict[str, Any] | None = None,
        refused: dict[str, NDArray[np.bool_]] | None = None,
    ) -> None:
        self.policy = policy
        self.examples = examples
        self.metered = metered
        self.inputs = inputs
        self.whole = whole or {}
        self.refused = refused or {}
        self.spent = np.zeros(examples)
        self.heard: Heard = []
        self.failures: dict[str, set[int]] = defaultdict(set)
        self.problems: dict[str, dict[int, str]] = defaultdict(dict)
        self.untested = np.zeros(examples, dtype=bool)
        self.unusual: Counter[str] = Counter()
        self.refusals: Ints | None = None
        self._recorded = recorded or {}
        self._screens = screens
        self._labels = labels

''' + between(batches, "    @property\n    def coder", "    @abstractmethod") + '''    def let_refusals_stand(self) -> None:
        """Ask nobody about a row after a refusal. That takes a slower run, which most tables do not need."""
        if not self._recorded or self.refused or REFUSED in self.labels:
            self.refusals = np.full(self.examples, ABSTAIN)
            self.metered = True

''' + sub(between(batches, "    def ask(self, name: str, rows: Ints) -> Answers:\n        if self.refusals is None", "    def each("),
 between(batches, "        answers, usual = self._answers", "        if screen := "), '''        answers = self._answers(name, rows)
        if self.refusals is not None:
            code = self.coder.get(REFUSED, len(self.labels))
            if (refused := self.refused[name][rows] if self.refused else answers.values == code).any():
                self.refusals[rows[refused]] = answers.values[refused]
                self.untested[rows[refused]] = True
                answers = replace(answers, values=np.where(refused, ABSTAIN, answers.values))
''', between(batches, "            self.spent[rows] +=", "        return answers\n\n    def each"), '''            usual = self.policy.panel.costs[name]
            self.spent[rows] += usual if answers.cost is None else np.nan_to_num(answers.cost, nan=usual)
            given = answers.values if self.refusals is None else np.maximum(answers.values, self.refusals[rows])
            self.heard.append((name, rows, given))
''') + '''    def _answers(self, name: str, rows: Ints) -> Answers:
        return self._recorded[name] if len(rows) == self.examples else self._recorded[name].take(rows)

    def answer_counts(self) -> Ints:
        """By row, how many members have given a label."""
        counts = np.zeros(self.examples, dtype=np.intp)
        for _, rows, values in self.heard:
            counts[rows] += values != ABSTAIN
        return counts

    def unasked(self, name: str, among: NDArray[np.bool_]) -> Ints:
        """Those of the marked rows that this member has not been asked about."""
        among = among.copy()
        for rows in (rows for asked, rows, _ in self.heard if asked == name):
            among[rows] = False
        return np.flatnonzero(among)

    def each(self, answers: Answers) -> list[Answer]:
''' + between(batches, "        def by_label(row", "        chances = (\n") + '''        count = len(answers.values)
        chances = [None] * count if answers.probabilities is None else map(by_label, answers.probabilities)
        confidence, cost = _listed(answers.confidence, count), _listed(answers.cost, count)
        return list(map(Answer, self.decoded(answers.values), confidence, chances, cost))

    def joined(self, verdicts: Sequence[Verdict]) -> Verdicts:
        confidence = np.array([verdict.confidence for verdict in verdicts], dtype=float)
        values = self.encoded([verdict.label for verdict in verdicts])
        return Verdicts(values, None if np.isnan(confidence).all() else confidence)

''' + between(batches, "    def encoded(", "class Recorded") + '''@dataclass(frozen=True, eq=False)
class Served:
    """A batch, decided. The verdicts include those that are `deferred`."""

    batch: Metered
    verdicts: Verdicts
    deferred: NDArray[np.bool_]

    @property
    def proposed(self) -> NDArray[Any]:
        """The decisions, deferred or not."""
        return self.verdicts.values

    @cached_property
    def values(self) -> NDArray[Any]:
        """The decisions that are served."""
        return np.where(self.deferred, ABSTAIN, self.proposed) if self.deferred.any() else self.proposed

''' + served + svc + "\n\n" + between(batches, "def has_decision", "class Metered") + '''def _listed(figures: Floats | None, count: int) -> list[float | None]:
    """As a list, with None for a figure that is not given."""
    return [None] * count if figures is None else [None if value != value else value for value in figures.tolist()]
''')
put("policy/batches", moved("policy.service", "Metered") + moved("policy.session", "FAILED", "answer_of", "is_forgiving", "whole_answer_of"))

# ---------------------------------------------------------------- session
replies = between(batches, "def is_forgiving", "def has_decision")
replies = sub(replies, "    if isinstance(reply, Answer) and reply is FAILED:", "    if reply is FAILED:",
 '"""With labels as the coder spells them. Without a coder, the answers are points."""', '"""A callback\'s reply, checked, with labels as the coder spells them. Without a coder, it is a point."""',
 "_refusal(", "_bad_reply(", "def replies_for(name: str, given: Any, rows: int, *, whole: bool = False)", "def _replies_for(name: str, given: Any, rows: int, *, whole: bool)",
 between(replies, "    if (\n        isinstance(given, str | bytes", "        raise _refusal(name, given"), '    is_single = isinstance(given, str | bytes | Mapping | set) or getattr(given, "ndim", 1) == 0\n    if is_single or not isinstance(given, Sized):\n',
 "an Answer whose confidence, probabilities and cost are numbers", "an Answer whose confidence, probabilities and cost are numbers",
 "def attempted(call: Callable[[], Any], *, forgiving: bool) -> Any:\n", 'def attempted(call: Callable[[], Any], *, forgiving: bool) -> Any:\n')
put("policy/session", '''"""Asking through a callback: a `Session` for one example, `Asking` for a batch, and the checks on replies."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from votesack.data import limits
from votesack.data.answer import Answer, Answers, Point, is_no_answer, sum_tolerance, unlisted_label
from votesack.data.examples import ABSTAIN, LabelCodes, form_of, is_refusal
from votesack.data.sheet import Column
from votesack.data.text import one_value, to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import example_inputs, read_inputs
from votesack.io.tables.table import values_of
from votesack.plugin.rule import Ask, Verdict, checked_step
from votesack.policy.service import CONFIDENCE_DECIMALS, Decision, Label, Metered, Service

FAILED = Answer(None)
"""Stands for a call that failed. It abstains."""

AskOne: TypeAlias = Callable[[str], Any]
AskMany: TypeAlias = Callable[[str, Ints], Sequence[Any]]


class Session:
    """Says whom to ask, and takes their answers. Get one from `Ensemble.session`.

    Attributes:
        wanted: The members to ask now, in any order or all at once. It is empty once there is a decision.
        problems: By member, a sentence for its reply if that was not in the recorded form.
    """

    def __init__(self, service: Service, inputs: Any = None, *, forgiving: bool = False) -> None:
        featurizers = service.policy.input_featurizers
        self._service = service
        self._inputs = example_inputs(inputs, featurizers) if featurizers else None
        self._policy = service.policy.for_example(self._inputs) if self._inputs else service.policy
        self._forgiving = forgiving
        self._coder: LabelCodes | None = None
        self._answers: dict[str, Answer] = {}
        self._whole: dict[Label, Any] = {}
        self._asked: list[str] = []
        self._spared: list[str] = []
        self._is_untested = False
        # The rule's own verdict, and then the one that is served.
        self._proposal: Verdict | None = None
        self._verdict: Verdict | None = None
        self.wanted: list[str] = []
        self.problems: dict[str, str] = {}
        self._advance()

''' + sub(between(session, "    def tell(", "    def _end_with_refusal"),
 "self._service.as_it_is(answer) or self._checked(name, answer)", "self._checked(name, answer)",
 "        self._answers[name] = self._screened(name, checked)\n", '''        self._is_untested |= checked is FAILED
        if screen := self._service.screens.get(name):
            checked, flaw, problem = screen.one(checked)
            if flaw:
                self._is_untested = True
            if problem:
                self.problems[name] = problem
        self._answers[name] = checked
''', "self._problems", "self.problems", "self._service.policy.panel", "self._policy.panel") + '''    @property
    def summary(self) -> Floats | None:
        """All that the rule took from this example's inputs, for a log."""
        return self._service.policy.summary(self._inputs) if self._inputs else None

''' + sub(between(session, "    @property\n    def numeric_inputs", "    @property\n    def problems"), "As they were read, whichever way they were written.", "The inputs that are numbers, as they were read, for a log.") + '''    def is_sure_to_serve(self, name: str) -> bool:
        """Whether any answer by this member will be the decision, so that it can be streamed."""
        service, form = self._service, self._service.forms.get(name)
        has_labels = service.labels or service.valid or (form and form.labels is not None)
        is_alone_with_free_text = len(self._policy.panel.order) == 1 and not has_labels
        if self.wanted != [name] or not (service.serves_whole or is_alone_with_free_text):
            return False
        if self._policy.reads_details:
            is_last_resort = self._proposal is not None
            return service.has_last_resort and (is_last_resort or self._policy.serves_any_answer(self._answers, name))
        # The policy cannot tell one such answer from another, so one trial speaks for all.
        label = name if service.serves_whole else "any answer"
        trial = copy.copy(self)
        trial._answers = self._answers | {name: Answer(label)}
        step = trial._step()
        return isinstance(step, Verdict) and step.label == label

    def end_with(self, name: str, answer: Answer) -> None:
        """End with no decision, since this member's reply has gone out in part, and then gave no answer."""
        self._answers[name] = answer
        self.wanted = []
        self._verdict = Verdict(None)

    def _advance(self) -> None:
        step = self._step()
        if isinstance(step, Verdict):
            self._verdict = step
        else:
            self.wanted = list(step.names)
            self._asked += self.wanted

    def _step(self) -> Ask | Verdict:
        """The steps of `Service.run`, for one example. The rule sees only the answers that it asked for."""
        service, answers, panel = self._service, self._answers, self._policy.panel
        if self._proposal is None:
            step = checked_step(self._policy, answers)
            if isinstance(step, Ask):
                return step
            self._proposal = step
            self._has_given_up = step.label is None and all(answer.label is None for answer in answers.values())
        verdict = self._proposal
        if service.quorum > 1 and verdict.label is not None:
            if (missing := service.quorum - sum(answer.label is not None for answer in answers.values())) > 0:
                unasked = [name for name in panel.order if name not in answers]
                return Ask(unasked[:missing]) if unasked else Verdict(None)
        elif self._has_given_up and service.has_last_resort:
            verdict = Verdict(next(reversed(answers.values()), FAILED).label)
            if verdict.label is None and (unasked := [name for name in panel.priority if name not in answers]):
                return Ask(unasked[:1])
        if verdict.label is None:
            return Verdict(None)
        confidence = service.calibration.one(verdict, answers) if service.calibration else verdict.confidence
        confidence = None if confidence is None else round(confidence, CONFIDENCE_DECIMALS)
        least = service.least_confidence
        is_deferred = least is not None and (confidence is None or confidence < least or self._is_untested)
        return Verdict(None if is_deferred else verdict.label, confidence)

'''.replace("            self._has_given_up = step", "            self._has_given_up = step") + between(session, "    def _end_with_refusal", "    def _screened") + '''    def _checked(self, name: str, reply: Any) -> Answer:
        """The usual reply, a known label with at most a plain confidence, is spared the slower checks."""
        known = self._service.bare_answers
        if type(reply) is str and reply in known:
            return known[reply]
        if type(reply) is Answer and reply.probabilities is None and reply.cost is None:
            is_plain = type(reply.confidence) is float and reply.confidence == reply.confidence
            if is_plain and type(reply.label) is str and reply.label in known:
                return reply
''' + between(session, "        if self._coder is None and not", "    def _advance") + '''
async def drive(session: Session, ask: AskOne, timeout: float | None, *, forgiving: bool, parallel: bool) -> None:
    """Bring a session to its decision with a callback that is awaited. Each call runs in a task of its own.

    Clients may swallow a cancellation, wrap it in an error of theirs, or leak one that nobody asked for, so
    only the wait here says whether the decision was cancelled.
    """
''' + between(session, "    while session.wanted:\n        names", "# MERGED A session whose").replace("ask: Callable[[str], Any]", "ask: AskOne") + '''class Asking(Metered):
    """A batch whose answers come from the callback of `decide_many`."""

    def __init__(self, service: Service, ask: AskMany, examples: int, inputs: Any, *, forgiving: bool) -> None:
        policy = service.policy
        self._coder = None if service.takes_points else service.coder()
        read = read_inputs(inputs, policy.input_featurizers, examples) if policy.input_featurizers else None
        super().__init__(policy, service.screens, examples, self._coder, metered=True, inputs=read)
        self._ask = ask
        self._forgiving = forgiving
        if service.serves_whole:
            self.whole = {name: {} for name in policy.panel.order}
            self.refused = {name: np.zeros(examples, dtype=bool) for name in policy.panel.order}

    def _answers(self, name: str, rows: Ints) -> Answers:
        # A copy, so that a callback cannot change the rows that the policy goes on with.
        given = attempted(partial(self._ask, name, rows.copy()), forgiving=self._forgiving)
        count = len(rows)
        replies = [FAILED] * count if given is FAILED else _replies_for(name, given, count, whole=bool(self.whole))
        if self.whole:
            pairs = [whole_answer_of(name, reply, forgiving=self._forgiving) for reply in replies]
            self.whole[name].update(zip(rows.tolist(), (whole for _, whole in pairs), strict=True))
            self.refused[name][rows] = [is_refusal(whole) for _, whole in pairs]
            checked = [answer for answer, _ in pairs]
        elif self._coder is not None and set(map(type, replies)) <= {str}:
            return Answers(np.fromiter(map(self._coder.__getitem__, replies), dtype=np.int32, count=count))
        else:
            checked = [answer_of(name, reply, self._coder, forgiving=self._forgiving) for reply in replies]
        failed = rows[np.array([answer is FAILED for answer in checked], dtype=bool)]
        self.failures[name].update(failed.tolist())
        self.untested[failed] = True
        return self._as_arrays(name, checked)

    def _as_arrays(self, name: str, checked: list[Answer]) -> Answers:
        confidence = np.array([answer.confidence for answer in checked], dtype=float)
        cost = np.array([answer.cost for answer in checked], dtype=float)
        labels = list(dict.fromkeys(label for answer in checked for label in answer.probabilities or ()))
        what = f"the probabilities of {quoted(name)}; ask for fewer rows at once"
        limits.PROBABILITY_CELLS.check(len(checked) * len(labels), what)
        columns = {label: place for place, label in enumerate(labels)}
        chances = np.full((len(checked), len(labels)), np.nan)
        for row, answer in enumerate(checked if labels else ()):
            for label, chance in (answer.probabilities or {}).items():
                chances[row, columns[label]] = chance
        codes = self.encoded(labels).tolist()
        values = self.encoded([answer.label for answer in checked])
        return Answers(values, confidence, chances if labels else None, codes, cost)


''' + between(batches, "class _NoAnswerError", "def is_forgiving") + replies + "LiveSession = Session  # MOVED\n")
t = Path(C+"policy/session.py").read_text()
put("policy/session", sub(t, "        self._is_untested = False\n", "        self._is_untested = False\n        self._has_given_up = False\n"))

# ---------------------------------------------------------------- forms
screen = between(forms, "class Screen:")
put("policy/forms", sub(forms,
 '''"""The form that each member's answers had in the votes, which its replies must keep to."""''',
 '''"""The form that each member's answers had in the votes, and the screen that holds its replies against that.

A label that is out of form abstains. A confidence or probabilities that are out of form are dropped, so that
the label counts as a bare one.
"""''', between(forms, "# MERGED Holds each", "class Flaw"), "", between(forms, "class Screened", "class Screen:"), "", "Annotated, NamedTuple", "Annotated",
 '"""For one member. A file from before forms were saved has only its declared labels."""', '"""Checks one member\'s replies. Without a form, as from an old file, it checks only the declared labels."""',
 "        self._name, self._form = name, form or _ANY_FORM\n", "        self._name = name\n        self._form = form or _ANY_FORM\n",
 "            own = pool.sparse.members == member\n            given, truth = Answers(pool.sparse.codes[own]), answered.truth[pool.sparse.examples[own]]\n",
 "            entries = pool.sparse.members == member\n            given = Answers(pool.sparse.codes[entries])\n            truth = answered.truth[pool.sparse.examples[entries]]\n",
 between(forms, "    if declared:\n        truths: set", "    return {name: _form_of"), "    truths = set(range(len(declared))) if declared else _enforceable_truths(answered.truth, pool.groups, mistakes)\n",
 between(screen, "    def one(", "    def _reported"), '''    def one(self, answer: Answer) -> tuple[Answer, Flaw, str | None]:
        """The answer to use, its flaw, and a sentence if it is out of form."""
        if answer.label is None:
            return answer, self._blank, None
        trusted, flaw = answer, Flaw.NONE
        if self._labels is not None and answer.label not in self._labels:
            trusted, flaw = Answer(cost=answer.cost), self._stray
        elif self._checks_soft_outputs:
            scale, confidence, chances = self._form.confidences, answer.confidence, answer.probabilities
            if not chances or (self._labels is not None and self._labels.isdisjoint(chances)):
                flaw = self._no_probabilities
            if flaw > Flaw.UNTESTED or not self._form.with_probabilities:
                chances = None
            if scale is None:
                confidence = None
            elif confidence is None:
                flaw = max(flaw, self._no_confidence)
            elif not scale.admits(confidence):
                confidence, flaw = None, Flaw.OTHER_SCALE
            if confidence is not answer.confidence or chances is not answer.probabilities:
                trusted = Answer(answer.label, confidence, chances, answer.cost)
        return trusted, flaw, self._reported(flaw, answer.label, answer.confidence) if flaw > Flaw.UNTESTED else None

    def many(self, answers: Answers, labels: Sequence[str]) -> tuple[Answers, NDArray[np.int8], dict[int, str]]:
        """`one` for each row, with the sentences by their place. `labels` spell the codes."""
        values, scale = answers.values, self._form.confidences
        given = np.broadcast_to(np.nan, len(values)) if answers.confidence is None else answers.confidence
        flaws = np.zeros(len(values), dtype=np.int8)
        codes, strays = None, set()
        if self._labels is not None:
            present = {*np.flatnonzero(np.bincount(values[values >= 0])).tolist(), *answers.listed} - {ABSTAIN}
            codes = {code for code in present if labels[code] in self._labels}
            strays = present - codes
        if self._checks_soft_outputs:
            confidence = chances = None
            if self._form.with_probabilities:
                flaws[~has_probabilities(answers, codes)] = self._no_probabilities
                chances = answers.probabilities
                if chances is not None and (dropped := flaws > Flaw.UNTESTED).any():
                    chances = np.where(dropped[:, np.newaxis], np.nan, chances)
            if scale is not None:
                missing, admitted = np.isnan(given), scale.admits(given)
                flaws[missing] = flaws[missing].clip(self._no_confidence)
                flaws[~missing & ~admitted] = Flaw.OTHER_SCALE
                confidence = np.where(admitted, given, np.nan)
            answers = replace(answers, confidence=confidence, probabilities=chances)
        flaws[values < 0] = self._blank
        if strays:
            is_stray = np.isin(values, list(strays))
            flaws[is_stray] = self._stray
            answers = replace(answers, values=np.where(is_stray, ABSTAIN, values))
        flawed = np.flatnonzero(flaws > Flaw.UNTESTED).tolist()
        return answers, flaws, {row: self._reported(Flaw(flaws[row]), labels[values[row]], given[row]) for row in flawed}

''', between(screen, "\n    @cached_property\n    def _listed_labels", "\n\n_ANY_FORM"), "", "from functools import cached_property\n", "",
 "        self._checks_soft_outputs = form", "        self._listed_labels = listed(sorted(self._labels or ()), 6)\n        self._checks_soft_outputs = form"))

# ---------------------------------------------------------------- drift
stored = between(parts, "class Moments", "# MERGED How a member")
stored = sub(stored, "= Field(default=None, exclude_if=lambda scores: scores is None)", "= None", ", exclude_if=lambda inputs: not inputs", "",
 '''"""How often each of an input's commonest features lies above 0, which is the average."""''', '''"""How often each of an input's commonest features lies above 0, the average. It holds no input's value."""''')
rest = between(drift, "class Drift(Record)")
rest = sub(rest, "_Test", "_Comparison", '"""With the chances, if nothing had changed, of falling and of rising so far."""', '"""A figure then and now, with its chances of falling and of rising so far if nothing had changed."""',
 between(rest, "def baseline_of", "    new_batch, truth"), '''def baseline_of(service: Service, pool: Pool, metric: Metric, served: Served | None = None) -> Baseline:
    """What to expect of the ensemble: the `observed` figures, with the mix of each input."""
    columns, independent = pool.inputs.columns if pool.inputs else {}, _independent_share(pool, service)
    featurizers = service.policy.input_featurizers
    mixes = {name: _mix_of(featurizers[name], columns[name], independent) for name in featurizers}
    return observed(service, pool, metric, served).model_copy(update={"inputs": mixes})


def observed(service: Service, pool: Pool, metric: Metric, served: Served | None) -> Baseline:
    """The figures on a pool whose truth is −1 where it is not known. `served` spares running it again."""
''', "        estimate=[estimate.value, estimate.low, estimate.high] if estimate else None,\n", "        estimate=None,\n",
 between(rest, "def moved_inputs", "class _Test"), '''def moved_inputs(before: Baseline, service: Service, pool: Pool) -> Iterator[Drift]:
    """For each input whose mix has moved, the share that moved most clearly."""
    columns, independent = pool.inputs.columns if pool.inputs else {}, _independent_share(pool, service)
    for name in filter(columns.__contains__, before.inputs):
        mix = before.inputs[name]
        column = columns[name][random_rows(len(columns[name]), _MOST_ROWS)]
        transformed = service.policy.input_featurizers[name].transform(column)
        if max(mix.features, default=-1) >= transformed.shape[1]:
            raise VotesackError("what was expected of an input is about features that its featurizer lacks")
        if not (mix.examples and (total := round(independent * len(column)))):
            continue
        features = dense_columns(transformed, np.array(mix.features, dtype=np.intp))
        # Indicators × examples. The first is for having none of the features.
        holds = np.vstack([~features.any(axis=1), features.T > 0])
        old, new = [mix.blank, *mix.above], [round(independent * int(count)) for count in holds.sum(axis=1)]
        tests = [(min(_tails(old[place], mix.examples, new[place], total)), old[place], place) for place in range(len(old))]
        chance, hits, clearest = min(tests)
        if chance < _FOR_INPUTS / (2 * len(tests) * len(before.inputs)):
            figure = "the share with one of its common features" if clearest else "the share of blank, rare or unseen values"
            values = set(column[holds[clearest]].tolist()) if column.ndim == 1 else set()
            if len(values) == 1 and 0 < len(value := values.pop()) <= _LONGEST_NAMED:
                figure = f"the share of {value!r}"
            yield Drift(member=None, input=name, figure=figure, expected=hits / mix.examples, found=new[clearest] / total)


''' + sub(between(drift, "def mix_of", "def indicators_of"), "def mix_of", "def _mix_of",
   '"""`independent` is what an example counts for."""', '"""Count an input\'s commonest features. `independent` is what an example counts for."""',
   "    counts = _nonzero_counts(featurizer.transform(column[choosing]))\n", '''    sample = featurizer.transform(column[choosing])
    if isinstance(sample, SparseFeatures):
        counts = np.bincount(sample.columns, minlength=sample.shape[1])
    else:
        counts = np.count_nonzero(sample, axis=0)
'''))
put("policy/drift", sub(between(drift, '"""Has anything', "from votesack.policy.intervals"), "import NamedTuple", "import Annotated, Any, NamedTuple, Self", "from numpy.typing import NDArray\n", "from pydantic import Field, model_validator\n", "import Record", "import Config, Record", "Features, Featurizer, Sparse", "Featurizer, Sparse")
 + "from votesack.policy.service import Served, Service\n\n" + between(drift, "# The chance of any false alarm is shared", "\n\nclass Drift") + between(drift, "# More would only dilute", "\n\nclass Indicator")
 + "\n_Tally = Annotated[int, Field(ge=0, le=10**12)]\n\n\n".replace("_Tally", "_Number") + stored.replace("_Count", "_Number") + rest)

# ---------------------------------------------------------------- evaluate
judged = between(intervals, "class Interval(Record)")
judged = sub(judged, '''    """An ensemble's outcomes on some examples, under a metric. `spent` and `deferred` are by example."""
''', '''    """An ensemble's outcomes on some examples, and how far the metric's value may lie from its value on all.

        variance = Σ_u influence[u]²

    A unit u is an example, a group or a period. Its influence is its share of the deviation from the mean, or
    for a metric that is no mean, the jackknife's. A share gets Wilson's interval at the number of independent
    examples that would have this variance. Any other value gets the normal interval.
    """
''', "    spent: Floats\n    deferred: NDArray[np.bool_]\n    confidence", "    spent: Floats\n    deferred: NDArray[np.bool_]\n    confidence",
 between(judged, "        spent, deferred = (\n", "        return Judged(outcomes"), '''        outcomes = Outcomes.joined([part.outcomes for part in parts])
        spent = np.concatenate([part.spent for part in parts])
        deferred = np.concatenate([part.deferred for part in parts])
        span = max(part.score_span for part in parts)
''', between(judged, "        unseen = (\n", "        margin = self._margin(differences"), '''        unseen = (self._typical_unit * (self.score_span or 1)) ** 2
        unseen += self._unjudged_variance + other._unjudged_variance
''', between(judged, "        without = np.array(\n", "        return np.asarray((without"), '''        values = [metric.value(replace(outcomes, weights=rest)) if rest.any() else self.value for rest in kept]
        without = np.array(values)
''', between(judged, "        return np.asarray(\n            np.bincount(self._units"), '''        deviations = weights * (values - self.outcomes.mean(values))
        return np.asarray(np.bincount(self._units, deviations) / weights.sum())
''', '"""On some of the examples."""', '"""The same on only the marked examples."""', '"""With its margin."""', '"""The mean cost of a decision, and its margin."""',
 '"""At 95%. `inflation`', '"""The value with its 95% interval. `inflation`', '"""Wilson\'s for a share, and otherwise the normal ones."""', '"""The interval\'s ends: Wilson\'s for a share, and otherwise the normal ones."""',
 '"""Two-sided. Student\'s, where', '"""The two-sided quantile. It is Student\'s, where')
ev = sub(between(evaluate, "def evaluate("), "# MERGED A saved ensemble on new examples. Nothing is fitted.\n\n\n", "",
 '"""Costs and confidences need `metered`, which is slower. Deferred examples are decided all the same."""', '"""Run the served policy. Costs and confidences need `metered`, which is slower. Deferred rows count too."""',
 "def check(service: Service, baseline: Baseline | None, pool: Pool, metric: Metric) -> Evaluation:\n", 'def check(service: Service, baseline: Baseline | None, pool: Pool, metric: Metric) -> Evaluation:\n    """Evaluate a saved ensemble on new examples, and compare with its baseline. Nothing is fitted."""\n',
 "    notes = [*pool.table_notes, *_problem_notes(served), *_stray_truth_notes(service, pool)]\n", "    notes = [*pool.table_notes, *_notes(service, pool, served, found)]\n",
 between(evaluate, "    if service.least_confidence is not None:\n        notes +=", "    if not (baseline and"), "",
 between(evaluate, "    is_comparable = ", "    # A member's record"), "",
 "metric, interval, served)\n", "metric, served)\n    if found.value is not None and service.least_confidence is None:\n        now = now.model_copy(update={\"estimate\": [found.value, found.low, found.high]})\n",
 '"""`by` is one of the pool\'s inputs."""', '"""An evaluation for each value of `by`, which is one of the pool\'s inputs."""', '"""Without drift."""', '"""The figures of a metered run, without drift."""',
 '"""By example. Where nobody answered, it is the lowest score of those blanks, or else of all."""', '"""Each served answer\'s score. Where nobody answered, it is the lowest of those blanks\', or else of all."""',
 '"""For all that counts right decisions, such as a calibration or a promise."""', '"""Truths under which just the answers that passed are right, for a calibration or a promise."""',
 between(evaluate, "def _unmeasured_note", "def with_truths_matched"), '''def _notes(service: Service, pool: Pool, served: Served, found: Evaluation) -> Iterator[str]:
''' + between(evaluate, "    for name, sentences in served.batch.problems", "\n\ndef _stray") + "    # A log may have only a digest of such a truth, so a slip in it cannot be seen there.\n" + between(evaluate, "    if pool.votes and service.labels:", "\n\ndef _deferral")
 + between(evaluate, "    for name, count in (+served", "\n\ndef with_truths").replace("(+served.batch.unusual).items():", "(+served.batch.unusual).items() if service.least_confidence is not None else ():") + '''    if found.value is None:
        figure = "Accuracy was not measured, and nor was agreement with a reference"
        figure, outcome = ("The mean score was not measured", "score") if pool.scores else (figure, "truth")
        remedy = "" if found.checked else f" To see that, add a {outcome} to a random sample of the rows."
        yield f"{figure}. Members can grow confidently wrong with no other sign.{remedy}"
    yield from found.notes
    if pool.scores and 0 < found.checked < pool.examples:
        yield (
            f"{pool.examples - found.checked:,} of the served answers have no score. Their member's "
            "known scores stand for them or, if it has none, all others. The interval allows for that."
        )


''', between(evaluate, "def _reweighted", "def _unmeasured_note"[:0] + "def _unmeasured_note"), "",
 "    if verification is not None:\n        checked = _reweighted(pool, verification)\n", "    if verification is not None and pool.votes:\n        sampling = replace(pool.sampling, known=pool.votes.truth, verification=verification)\n        checked = replace(pool, sampling=sampling).verified()\n")
put("policy/evaluate", '''"""The one way in which an ensemble is judged: by running the policy that it serves."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

''' + sub(between(evaluate, "import numpy as np", "from votesack.policy.batches"), "import verification_note,", "import FORECAST_INFLATION, forecast_shift, has_trend, verification_note,") + '''from votesack.policy.drift import Baseline, Drift, drifts, malformed, moved_inputs, observed
from votesack.policy.service import Served, Service, has_decision

_RISK = 0.05
_MOST_BLOCKS = 200
# No decision has this code.
_NOT_PASSED = -2


''' + judged + "\n\n" + ev)
put("policy/intervals", moved("policy.evaluate", "Interval", "Judged"))
put("policy/parts", moved("policy.ensemble", "SETUP_COLUMN", "CallSetup", "Promise"))

# ---------------------------------------------------------------- ensemble
put("io/stored_ensemble", '''"""Brings a saved ensemble of an older format up to date, as a dict. A rule migrates its own options."""

from typing import Any

NEWEST_ENSEMBLE = 4

# What each format added, with the value that an older file stands for. Older ones also left out what was None.
_ADDED: dict[int, dict[str, Any]] = {
    2: dict.fromkeys(["calibration", "valid", "match", "quorum", "promise", "expected"]),
    3: dict.fromkeys(["recorded_with", "budget"]),
}


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """The document in the newest format. One of an unknown format is left for validation to refuse."""
    for version, migration in enumerate((_from_1, _from_2, _from_3), start=1):
        if document.get("format_version") == version:
            document = migration(document) | {"format_version": version + 1}
    return document


def _from_1(document: dict[str, Any]) -> dict[str, Any]:
    return document


def _from_2(document: dict[str, Any]) -> dict[str, Any]:
    return {"forms": None} | document


def _from_3(document: dict[str, Any]) -> dict[str, Any]:
    return document
''')
put("io/stored_ensemble", '''"""Brings a saved ensemble of an older format up to date, as a dict. A rule migrates its own options."""

from typing import Any

NEWEST_ENSEMBLE = 4

# Before format 4, these were left out where they were None.
_OPTIONAL = "calibration", "valid", "match", "quorum", "promise", "expected", "recorded_with", "budget"


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """The document in the newest format. One of an unknown format is left for validation to refuse."""
    if document.get("format_version") in (1, 2):
        document = {"forms": None} | document | {"format_version": 3}
    if document.get("format_version") == 3:
        # Only answers side by side set what is expected. A crowd's answers set the forms alone.
        missing = "abstain" if document.get("expected") else "unasked" if document.get("forms") else None
        added = dict.fromkeys(_OPTIONAL) | {"hard_budget": None, "missing": missing}
        document = added | document | {"format_version": 4}
    return document
''')
body = between(ensemble, "class Ensemble(Config)", "def _or_never")
def overloads(name, args, options, one, many, pre="def"):
    return f'''    @overload
    {pre} {name}(self, {args}, *, trace: _No = False, **rest: Unpack[{options}]) -> {one}: ...
    @overload
    {pre} {name}(self, {args}, *, trace: _Yes, **rest: Unpack[{options}]) -> {many}: ...
'''
body = sub(body, '''    format_version: Literal[1, 2, 3, 4]
    """The oldest stored format that can hold it."""
''', '''    format_version: Annotated[Literal[1, 2, 3, 4], AfterValidator(lambda _: NEWEST_ENSEMBLE)] = 4
    """The format that it is saved in, which is always the newest."""
''', "    promise: Promise | None = None\n", '''    missing: Literal["abstain", "unasked"] | None = None
    """How the blanks in its pool's answers were read. None if that had no answers."""
    promise: Promise | None = None
''', between(body, "    @model_serializer", "    @model_validator"), "",
 between(body, "        if (\n            self.calibration\n", "        if self.rule.takes == \"points\" and"), '''        calibration, expected = self.calibration, self.expected
        by_member: dict[str, list[Iterable[str]]] = {
            "the calibration": [calibration.agreeing, calibration.disagreeing] if calibration else [],
            "what was expected": [expected.overall, expected.when_asked] if expected else [],
            "the forms": [] if self.forms is None else [self.forms],
        }
        for part, tables in by_member.items():
            if any(sorted(table) != names for table in tables):
                raise ValueError(f"{part} must cover the same members")
''' if False else '''        calibration = self.calibration
        if calibration and not sorted(calibration.agreeing) == sorted(calibration.disagreeing) == names:
            raise ValueError("the calibration must cover the same members")
''' + between(body, "        if self.expected and not sorted", "        if self.rule.takes == \"points\" and"),
 between(body, "        rule = Rule.of(rule)\n", "\n    @property\n    def labels"), '''        reading = pool.reading
        parts: dict[str, Any] = {name: reading.given.get(name) for name in ("match", "quorum")}
        parts["valid"] = reading.labels or None
        if pool.replies or pool.sparse:
            parts["missing"] = "unasked" if pool.sparse else reading.missing or "abstain"
        return cls(members=names, costs=costs, priority=priority, order=order, rule=Rule.of(rule), **parts)
''',
 "trace: Literal[False] = False) -> list[Label]", "trace: _No = False) -> list[Label]", "trace: Literal[True]) -> list[Decision]", "trace: _Yes) -> list[Decision]",
 between(body, "    @overload\n    def decide(\n", "    ) -> Label | Decision:\n        \"\"\"Call `ask"), overloads("decide", "ask: AskOne", "_Options", "Label", "Decision") + '''    def decide(
        self, ask: AskOne, *, inputs: OneInput = None, trace: bool = False, on_error: OnError = "raise"
''',
 between(body, "    @overload\n    def decide_many(\n", "    def decide_many(\n        self,\n        ask: AskMany,\n        examples: int,\n        *,\n        inputs: ManyInputs = None,\n        trace: bool"), overloads("decide_many", "ask: AskMany, examples: int", "_Options", "list[Label]", "list[Decision]"),
 between(body, "        service = self.service\n        batch = Asking(", "        return served.decisions() if trace else served.labels()\n\n    @overload\n    async"), "        served = self.service.run(Asking(self.service, ask, examples, inputs, forgiving=is_forgiving(on_error)))\n",
 between(body, "    @overload\n    async def adecide(\n", "    async def adecide(\n        self,\n        ask: Callable[[str], Any],\n        *,\n        inputs: OneInput = None,\n        timeout: float | None = None,\n        on_error: OnError = \"raise\",\n        parallel: bool = False,\n        trace: bool"), overloads("adecide", "ask: AskOne", "_Async", "Label", "Decision", "async def"),
 "ask: Callable[[str], Any],", "ask: AskOne,", "        from votesack.policy.session import drive\n\n", "",
 "            # Only answers side by side set what is expected, and there blanks are members' failures.\n            if transcript and self.expected is None:", "            if transcript and self.missing != \"abstain\":",
 between(body, "        return (\n            found if by is None", "\n    def save"), '''        parts = {} if by is None else parts_of(service, votes, chosen, by)
        return found.model_copy(update={"parts": parts})
''',
 between(body, "            least = None if self.promise", "            object.__setattr__"), '''            least = None if self.promise is None else self.promise.least_confidence
            reading = self.valid, self.match == "loose", self.quorum or 1, self.forms or {}
            service = Service(self.rule.bind(panel), self.rule, self.calibration, least, *reading)
''', between(body, "        changed = self.model_copy"), '''        return self.model_copy(update=parts)

    def document(self) -> dict[str, Any]:
        """What `save` writes, and `ensemble_from` reads."""
        _refuse_borrowed_kind(self.rule)
        return self.model_dump(mode="json")


''')
promise = sub(between(parts, "class Promise(Config)", "class Moments"), between(parts, "    @model_serializer", "class Moments"), '''    @property
    def least_confidence(self) -> float:
        return math.inf if self.threshold is None else self.threshold


'''.replace("least_confidence", "least_confidence"), "examples: _Count", "examples: Annotated[int, Field(ge=0, le=10**12)]")
promise = sub(promise, between(promise, "\n    @property"), "\n\n")
body = sub(body, "            least = None if self.promise is None else self.promise.least_confidence\n", "            least = self.promise and (math.inf if self.promise.threshold is None else self.promise.threshold)\n")
setup = sub(between(parts, "class CallSetup", "def setups_in"), '"""All but the model\'s name are digests, so that a saved ensemble holds no prompt."""', '"""How `record` called a member. All but the model\'s name are digests, so that no prompt is saved."""',
 between(parts, "        ours = vars(self)", "        return [phrase"), '''        parameters = self.parameters if "+" in recorded.parameters else self.parameters.partition("+")[0]
        ours = vars(self) | {"parameters": parameters}
''')
loading = between(ensemble, "class MissingPluginError")
loading = sub(loading, between(loading, "def ensemble_from"), '''def ensemble_from(document: dict[str, Any], rules: Iterable[type[Rule]] = ()) -> Ensemble:
    """The ensemble in a stored document of any format."""
    document = migrated(document)
    _require_all(Ensemble, document)
    options = document["rule"]
    if not isinstance(kind := options.get("kind") if isinstance(options, dict) else None, str):
        raise VotesackError("rule.kind: should name the rule")
    given = {rule.model_fields["kind"].default: rule for rule in rules}
    try:
        rule_class = given.get(kind) or registry().find(Rule.role, kind)
    except VotesackError as error:
        raise MissingPluginError(
            f"it needs the plugin that provides the rule {quoted(kind)}; install that ({error})"
        ) from None
    # A plugin's rule may have gained an option since the file was written.
    if is_ours := rule_class.__module__.startswith("votesack."):
        _require_all(rule_class, options, "rule.")
    with as_user_error("rule"):
        rule = rule_class.model_validate(options, strict=is_ours)
    with as_user_error():
        return Ensemble.model_validate({**document, "rule": rule}, strict=True)


def _require_all(model: type[Config], stored: dict[str, Any], path: str = "") -> None:
    """A default in place of a field that was lost would decide otherwise."""
    if lost := [name for name in model.model_fields if name not in stored]:
        raise VotesackError("\\n".join(f"{path}{name}: is required" for name in lost))
'''.replace("strict=is_ours", "strict=is_ours or None"))
replay = between(ensembles, "class Ready(")
replay = sub(replay, "Rehearsal", "Replay", "    rehearsal: \"Replay | None\" = None", "    REPLAY_FIELD: \"Replay | None\" = None", "rehearsal", "replay", "REPLAY_FIELD", "replay",
 "class Ready(NamedTuple):\n", 'class Ready(NamedTuple):\n    """An ensemble that is ready to serve, with the mean cost of a decision."""\n\n',
 'if it was run on them."""\n', 'if it was run on them."""\n\n    rehearsal = property(lambda self: self.replay)  # type: ignore[misc]  # MOVED\n'.replace("    rehearsal = property(lambda self: self.replay)  # type: ignore[misc]  # MOVED\n", '    @property  # MOVED\n    def rehearsal(self) -> "Replay | None":  # MOVED\n        return self.replay  # MOVED\n'),
 '"""With its cheapest order of asking, its calibration, forms and baseline."""', '"""Replay it on the pool, to give it its cheapest order of asking, its calibration, forms and baseline."""',
 between(replay, "    if pool.whole:\n        ensemble = with_baseline", "    return Ready(ensemble, (whole").replace("rehearsal", "replay"), '''    if pool.whole:
        ensemble = with_baseline(ensemble, pool.whole, metric)
    else:
        expected = baseline_of(ensemble.service, _with_typical_truths(many), metric, replay.served)
        ensemble = ensemble.replaced(expected=expected)
''',
 '"""For `evaluate` to compare with."""', '"""The ensemble with its estimate among what is expected, for `evaluate` to compare with."""',
 '"""Only the formats that have forms have a place for them."""', '"""The ensemble with the limits on cost that it was chosen under."""',
 "    if not (ensemble.forms and math.isfinite(budget)):", "    if not math.isfinite(budget):",
 '"""With what its members\' answers were like, and how they were called."""', '"""The ensemble with what its members\' answers were like, and how they were called."""',
 "    return ensemble.replaced(forms=forms, recorded_with=setups_in(pool, ensemble.members))", '''    setups = {}
    if pool.sheet.has(SETUP_COLUMN):
        cells = dict(zip(pool.names, pool.texts(SETUP_COLUMN), strict=True))
        for name in ensemble.members:
            # A user's own table may have other things in a column of this title.
            with suppress(ValidationError):
                setups[name] = CallSetup.model_validate_json(cells[name])
    return ensemble.replaced(forms=forms, recorded_with=setups or None)''',
 between(replay, "    costs = [\n        0.0 if name", "    accuracy = dict"), "    costs = [0.0 if name in always else cost for name, cost in ensemble.service.policy.panel.costs.items()]\n",
 "        self.ensemble, self.examples = ensemble, examples\n", "        self.ensemble = ensemble\n        self.examples = examples\n",
 '"""`whole` has all the examples. Among scores, only a pass has a chance to be calibrated."""', '"""Fitted to this run. `whole` has all the examples. Among scores, only a pass has a chance."""',
 "self.served.verdicts, batch, truth", "self.served.verdicts, batch.heard, truth",
 '"""Early exit takes time in the square of the size."""', '"""Fewer rows for a large ensemble, since early exit takes time in the square of the size."""')
head = between(ensemble, "import math", "from votesack.policy.batches")
head = sub(head, "from functools", "from contextlib import suppress\nfrom functools", "Callable, Iterable", "Iterable", "Literal, Self, TypeAlias, cast, overload", "Literal, NamedTuple, Self, TypeAlias, TypedDict, Unpack, cast, overload",
 "import Field, model_serializer, model_validator", "import AfterValidator, Field, ValidationError, model_validator", "Floats, Ints, Members", "Floats, Members", "PARTS, read_inputs", "PARTS", "checked_ensemble, oldest_format", "migrated")
put("policy/ensemble", '"""Members plus a decision rule: what a selection leaves behind, how it is made ready, and how it is loaded."""\n\n' + head + '''from votesack.policy.calibration import Calibration, fit_calibration
from votesack.policy.drift import Baseline, baseline_of
from votesack.policy.evaluate import Evaluation, Interval, check, evaluate, parts_of, passes_as_truths, served_scores, with_truths_matched, without_stand_in, without_truths
from votesack.policy.forms import Form, recorded_forms
from votesack.policy.service import Decision, Label, Service
from votesack.policy.session import Asking, AskMany, AskOne, Session, attempted, drive, is_forgiving

SETUP_COLUMN = "recorded_with"
"""The column of the members table that holds each one's `CallSetup`."""
''' + between(ensembles, "_WORK_PER_ROW_WANTED", "\n\ndef scored_ensemble") + "\n" + between(ensemble, "OnError: TypeAlias", "\n\nclass Ensemble") + '''_Share = Annotated[float, Field(ge=0, le=1)]
_No: TypeAlias = Literal[False]
_Yes: TypeAlias = Literal[True]


class _Options(TypedDict, total=False):
    """The keywords that the overloads of `decide` and its kin share."""

    inputs: OneInput | ManyInputs
    on_error: OnError


class _Async(_Options, total=False):
    timeout: float | None
    parallel: bool


'''.replace("OneInput | ManyInputs", "Any") + promise + setup + body + between(ensemble, "def _refuse_borrowed_kind", "# MERGED").replace("its_class", "rule_class") + loading + "\n\n" + replay)
put("selection/ensembles", '''"""The ensembles that serve what a scorer scored."""

from votesack.data.types import Members
from votesack.plugin.objective import Scorer
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble
''' + moved("policy.ensemble", "Ready", "Replay", "ready_to_serve", "with_baseline", "with_budgets", "with_estimate", "with_forms") + "\nRehearsal = Replay  # MOVED\n\n\n" + between(ensembles, "def scored_ensemble", "class Ready"))
