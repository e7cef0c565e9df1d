"""The join: a row for each example, with one answer of each member, and either its truth or their scores.

No answer is ever changed. Where comparing the answers with one form of each target gives all the verdicts
that the tool logged, the answers can be voted on. Otherwise only their scores can be used.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import ABSTAIN
from votesack.data.examples import Votes, by_example, spread
from votesack.data.samples import samples_among, titles_of, turns_among
from votesack.data.text import loose_form
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.logs.ledger import UNKNOWN, Ledger, LoggedRun, as_texts, runs_by_member
from votesack.io.outputs import storable
from votesack.io.suspects import has_one_truth

_USUAL_INPUTS = ("task", "category", "prompt")
_NOT_ASKED = -1
# On fewer examples, members can agree throughout by being right.
_EXAMPLES_TO_SUSPECT = 20
# Free text seldom equals its reference, and seldom comes twice. Labels do far more often than this.
_OFTEN_EXACT = 0.1
_OFTEN_REPEATED = 0.5
_PUNCTUATION = re.compile(r"[\W_]+")
# Quotes, a fence or a currency sign add no more characters than this. It spares comparing whole essays.
_MOST_PUNCTUATION = 20


class Joined:
    """The ledger's rows that are kept, by member and example. What was dropped is in the ledger's notes."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        ledger.notes = list(dict.fromkeys(ledger.notes))
        questions = _agreed_questions(ledger)
        targets = _agreed_targets(ledger)
        classes = {target[0] for target in ledger.targets}
        for run in ledger.runs:
            run.fill_in_likeliest(classes)
        members = runs_by_member(ledger)
        limits.MEMBERS.check(len(members), "the logs")
        samples = _samples(ledger, members)
        self.titles = {name: titles_of(name, len(rows)) for name, rows in samples.items()}
        """By member: its samples' titles. Everywhere else in this class, each sample counts as a member."""
        self.runs = {title: members[name] for name in members for title in self.titles[name]}
        self.names = list(self.runs)
        examples, self.rows = _kept_rows(ledger, samples)
        self.ids = ledger.examples.spelt(examples)
        self.labels: Ints = ledger["label"][self.rows]
        """Members × examples, as `rows` is."""
        self.targets = targets[examples]
        self.first_forms = np.array([*(target[0] for target in ledger.targets), ABSTAIN])[self.targets]
        """By example: the code of its truth, where no verdict speaks for another form."""
        for name, count in zip(self.names, ledger["failed"][self.rows].sum(axis=1), strict=True):
            if count:
                ledger.notes.append(f"{quoted(name)} failed on {count:,} examples, which count as no answer.")
        self.inputs = self._inputs(examples.tolist())
        self.tasks = self.inputs.get("task") or [""] * len(self.ids)
        ledger.notes += self._warnings(examples, questions[examples])

    def by_member(self, title: str | int) -> dict[str, Floats]:
        """A figure of the ledger on each example, for the members that have any."""
        if not any(title in run.columns for run in self.ledger.runs):
            return {}
        column = self.ledger[title]
        figures = zip(self.names, map(column.take, self.rows), strict=True)
        return {name: values for name, values in figures if not np.isnan(values).all()}

    def probabilities(self) -> dict[str, dict[str, Floats]]:
        """By member, and by label in the order of its logs."""
        labels = {
            name: dict.fromkeys(label for run in runs for label in run.labels_with_probabilities)
            for name, runs in self.runs.items()
        }
        limits.LOGGED_CELLS.check(max(map(len, labels.values())) * len(self.ids), "the joined votes")
        by_label = {label: self.by_member(label) for label in set[int]().union(*labels.values())}
        texts = self.ledger.texts.labels
        return {
            name: {texts[label]: by_label[label][name] for label in codes if name in by_label[label]}
            for name, codes in labels.items()
        }

    def replies(self) -> Ints:
        """Members × examples: the codes of the whole replies, which are read from the logs again."""
        texts = self.ledger.texts
        for run in self.ledger.runs:
            run["reply"] = texts.codes(as_texts(run.replies())[0]) if run.replies else run["label"]
        return self.ledger["reply"][self.rows]

    def _inputs(self, examples: list[int]) -> dict[str, list[str]]:
        logged = self.ledger.inputs
        columns = {
            name: [storable(kept.get(example, "").strip()) for example in examples]
            for name in dict.fromkeys([*_USUAL_INPUTS, *sorted(logged)])
            if (kept := logged.pop(name, None))
        }
        truths = self.ledger.texts.spelt(self.first_forms)
        pairs = [pair for pair in zip(columns.get("category", ()), truths, strict=False) if all(pair)]
        if pairs and all(category.casefold() == truth.casefold() for category, truth in pairs):
            del columns["category"]
            self.ledger.notes.append("Left out the category, since it is the truth.")
        return {name: cells for name, cells in columns.items() if any(cells)}

    def _warnings(self, examples: Ints, questions: Ints) -> Iterator[str]:
        """Signs that the logs were not joined as the user meant. `questions` has each example's hash."""
        if len(tasks := sorted(set(self.tasks) - {""})) > 1:
            yield f"Joined {len(tasks):,} different tasks, which the column 'task' keeps: {listed(tasks)}."
            asked = {pair for pair in zip(questions.tolist(), self.tasks, strict=True) if pair[0] != UNKNOWN}
            if repeats := len(asked) - len({question for question, _ in asked}):
                yield (
                    f"{repeats:,} questions recur in another task, which makes estimates too hopeful. If "
                    "they are one task under several prompts, give `reader.tasks_are_prompts=true`."
                )
        for run in self.ledger.runs:
            if run.model is None and "target" in run.columns and not np.isin(run["example"], examples).any():
                yield (
                    f"No id in {str(run.path)!r} is that of an answer: it starts with "
                    f"{self.ledger.id_at(run.rows.start)}, and they with {quoted(self.ids[0])}."
                )
        is_telling = len(self.names) > 1 and (self.labels[0] != ABSTAIN).sum() >= _EXAMPLES_TO_SUSPECT
        if is_telling and (self.labels == self.labels[0]).all():
            yield (
                "All members give the same answer to every example. If that is the truth, name "
                "`reader.answer`."
            )


def _where_first(ledger: Ledger, title: str, row: int) -> str:
    """The place of the first row that knows this column for the same example."""
    examples = ledger["example"]
    return ledger.where(int(np.argmax((examples == examples[row]) & (ledger[title] != UNKNOWN))))


def _agreed_questions(ledger: Ledger) -> Ints:
    """The hash of each example's question, which all logs must agree on."""
    questions, differing = by_example(ledger["question"], ledger["example"], len(ledger.examples.labels))
    for row in differing:
        raise VotesackError(
            f"{ledger.where(row)}: the id {ledger.id_at(row)} stands for a different question in "
            f"{_where_first(ledger, 'question', row)}"
        )
    return questions


def _agreed_targets(ledger: Ledger) -> Ints:
    """Each example's target. One log may know more forms of a truth than another, but they must share one."""
    forms, codes, examples = list(ledger.targets), ledger["target"], ledger["example"]
    targets, differing = by_example(codes, examples, len(ledger.examples.labels))
    for row in differing:
        if set(own := forms[codes[row]]).isdisjoint(first := forms[targets[examples[row]]]):
            ours, theirs = ledger.texts.spelt([own[0], first[0]])
            raise VotesackError(
                f"{ledger.where(row)}: the id {ledger.id_at(row)} has the truth {quoted(ours)}, but "
                f"{quoted(theirs)} in {_where_first(ledger, 'target', row)}; is it a different question?"
            )
    return targets


def _samples(ledger: Ledger, members: dict[str, list[LoggedRun]]) -> dict[str, list[Ints]]:
    """For each member and each of its samples: the row of its answer to each example, in the logs' order."""
    is_crowd = any(run.setup.in_crowd for run in ledger.runs)
    for run in () if is_crowd else ledger.runs:
        # A long table may repeat its examples without saying so.
        if "repeat" not in run.columns and samples_among(turns := turns_among(run["example"]), False) > 1:
            run["repeat"] = turns
    examples, epochs, failed = ledger["example"], ledger["repeat"], ledger["failed"]
    labels, scores = ledger["label"], ledger["score"]

    def differs_from_previous(rows: Ints) -> NDArray[np.bool_]:
        differs = (np.diff(labels[rows]) != 0) | (np.abs(np.diff(scores[rows])) > 0)
        return np.asarray(differs & ~failed[rows[1:]])

    taken = {}
    copies = repeats = 0
    for name, runs in members.items():
        rows = np.concatenate([np.arange(run.rows.start, run.rows.stop) for run in runs])
        order = rows[np.lexsort((failed[rows], epochs[rows], examples[rows]))]
        is_copy = (np.diff(examples[order]) == 0) & (np.diff(epochs[order]) == 0)
        for pair in np.flatnonzero(is_copy & differs_from_previous(order)):
            first, row = order[pair : pair + 2]
            is_one_file = ledger.run_at(first).path == ledger.run_at(row).path
            advice = "" if is_one_file else ", or make them separate members with `names`"
            raise VotesackError(
                f"{ledger.where(row)}: {quoted(name)} answers {ledger.id_at(row)} twice, and differently in "
                f"{ledger.where(first)}; keep one run{advice}"
            )
        # Of copies, the first that did not fail.
        kept = order[np.append(True, ~is_copy)]
        turns = turns_among(examples[kept])
        is_new = differs_from_previous(kept) & (turns[1:] > 0) & ~failed[kept[:-1]]
        count = samples_among(turns, is_crowd or not is_new.any())
        if count == 1:
            # A single answer is the first that did not fail.
            kept = kept[np.argsort(failed[kept], kind="stable")]
            turns = turns_among(examples[kept])
        first_logged = spread(rows[::-1], examples[rows[::-1]], len(ledger.examples.labels), 0)
        by_turn = (kept[turns == turn] for turn in range(count))
        taken[name] = [own[np.argsort(first_logged[examples[own]])] for own in by_turn]
        copies += int(is_copy.sum())
        repeats += int(np.count_nonzero(turns >= count))
    if copies:
        ledger.notes.append(f"Dropped {copies:,} duplicates of an answer, as from a repeated run.")
    if repeats:
        ledger.notes.append(
            f"Dropped {repeats:,} repeats, such as epochs. They become a member's samples only where nearly "
            "every example has them, and some differ."
        )
    return taken


def _kept_rows(ledger: Ledger, samples: dict[str, list[Ints]]) -> tuple[Ints, Ints]:
    """The examples to keep, and members × examples of the ledger's rows, with −1 where one was not asked.

    An example that a member never saw is no mistake of that member, so only a crowd can keep it.
    """
    examples, answers = ledger["example"], {name: rows[0] for name, rows in samples.items()}
    asked = np.bincount(np.concatenate([examples[rows] for rows in answers.values()]))
    kept = np.flatnonzero(asked)
    if not any(run.setup.in_crowd for run in ledger.runs):
        total = len(kept)
        as_logged = examples[next(iter(answers.values()))]
        kept = as_logged[asked[as_logged] == len(answers)]
        if not kept.size:
            firsts = [f"{name}: {ledger.examples.labels[examples[own[0]]]}" for name, own in answers.items()]
            raise VotesackError(
                f"no example id is common to all members (their first ids are {listed(firsts, 4)}); collect "
                "only logs of the same task, give the files of one member one name with `names` or, for a "
                'crowd, select from its table with `missing="unasked"`'
            )
        if counts := [
            f"{quoted(name)} has {len(rows):,}" for name, rows in answers.items() if len(rows) < total
        ]:
            ledger.notes.append(
                f"Dropped {total - len(kept):,} of {total:,} examples that not every member was asked: "
                f"{', '.join(counts[:12])}."
            )
    columns = [rows for own in samples.values() for rows in own]
    limits.LOGGED_CELLS.check(len(columns) * len(kept), "the joined votes")
    table = np.empty((len(columns), len(kept)), dtype=np.int32)
    for member, rows in enumerate(columns):
        table[member] = spread(rows, examples[rows], len(asked), _NOT_ASKED)[kept]
    return kept, table


@dataclass
class Judgement:
    """How the joined answers count: by their truths in a pool of votes, or else by their scores."""

    notes: list[str]
    scored_members: list[str]
    """Those whose logs hold the tool's verdicts."""
    truths: Ints | None = None
    """By example: a label's code."""
    scores: Floats | None = None
    """Members × examples."""


def judge(joined: Joined, wants_scores: bool | None) -> Judgement:
    """Choose votes if they reproduce the tool's verdicts, and otherwise scores, unless the user chose."""
    logged = joined.by_member("score")
    notes = [] if wants_scores else _drop_confidences(joined, logged)
    if not logged and not wants_scores:
        kind = "This is a pool of votes, since the logs hold no verdicts."
        return Judgement([kind, *notes], [], truths=joined.first_forms)

    # Members × examples.
    scores = np.array([logged.get(name, np.full(len(joined.ids), np.nan)) for name in joined.names])
    verdicts = np.count_nonzero(~np.isnan(scores))
    truths = _agreeing_truths(joined, scores)
    # A member without scores is right where it gives the truth, as it was logged or as it is spelt now.
    unscored = [member for member, name in enumerate(joined.names) if name not in logged]
    is_right = (joined.labels[unscored] == truths) | (joined.labels[unscored] == joined.first_forms)
    scores[unscored] = np.where((joined.rows[unscored] >= 0) & (truths != ABSTAIN), is_right, np.nan)

    obstacle = "as was asked" if wants_scores else next(_obstacles(joined, truths, scores), None)
    if obstacle and wants_scores is not False:
        kind = f"This is a scored pool, so one member's answer is served whole: {obstacle}."
        notes += _scores_notes(joined, unscored, scores)
        return Judgement([kind, *notes], list(logged), scores=scores)
    if obstacle:
        kind = "This is a pool of votes, as was asked: an answer is right only if it equals the truth."
    else:
        kind = f"This is a pool of votes: the answers, as logged, give all {verdicts:,} of the verdicts."
    targets = list(joined.ledger.targets)
    for example in np.flatnonzero(truths != joined.first_forms):
        if truths[example] not in targets[joined.targets[example]]:
            target, truth = map(
                quoted, joined.ledger.texts.spelt([joined.first_forms[example], truths[example]])
            )
            notes.append(f"Truths are spelt as accepted answers are: {target} is written {truth}.")
            break
    return Judgement([kind, *notes], list(logged), truths=truths)


def _drop_confidences(joined: Joined, scores: dict[str, Floats]) -> list[str]:
    """Removes the members whose `score` is a confidence, as classifiers call theirs. Returns notes."""
    names = [name for name in scores if any(run.setup.scores_may_be_confidences for run in joined.runs[name])]
    if not names:
        return []
    labels = joined.labels[[joined.names.index(name) for name in names]]
    if not _are_confidences(np.array([scores[name] for name in names]), labels, joined.first_forms):
        return ["Took the scores as each answer's merit. If they are confidences, title them so."]
    for name in names:
        del scores[name]
    return [
        f"Ignored the scores of {listed(names)}, which look like confidences. If so, title the column "
        "'confidence'; if not, `scores=True` goes by them."
    ]


def _are_confidences(scores: Floats, labels: Ints, truths: Ints) -> bool:
    """Whether the answers (members × examples) are labels, and their scores do not follow from them."""
    is_known = ~np.isnan(scores) & (labels != ABSTAIN)
    if not is_known.any() or set(np.unique(scores[is_known])) == {0, 1}:
        return False
    values = np.unique(scores[~np.isnan(scores)])
    labels_repeat = 1 < max(len(np.unique(given)) for given in labels) <= _OFTEN_REPEATED * len(truths)
    if (truths == ABSTAIN).all():
        # A rubric from 0 to 1 has only a few steps, such as 0, ½ and 1.
        return bool(labels_repeat and values[0] > 0 and values[-1] <= 1 and len(values) > 2)
    is_exact = (labels == truths) & is_known
    are_labels = is_exact.sum() >= _OFTEN_EXACT * is_known.sum() or (is_exact.any() and labels_repeat)
    # Credit is given in full for an exact answer, and not for every answer.
    exact_is_top = values[-1] % 1 == 0 and len(values) > 1 and (scores[is_exact] == values[-1]).all()
    # And members with the same answer to an example get the same credit.
    order = np.argsort(labels, axis=0)
    is_same_answer = np.diff(np.take_along_axis(labels, order, axis=0), axis=0) == 0
    gaps = np.abs(np.diff(np.take_along_axis(scores, order, axis=0), axis=0))
    is_credit = exact_is_top and not (gaps[is_same_answer] > 0).any()
    return bool(are_labels and not is_credit)


def _agreeing_truths(joined: Joined, scores: Floats) -> Ints:
    """By example: the form of its target that agrees best with the tool's verdicts, as a label's code.

    A target is seldom spelt as an answer is: it may be an index, a list of aliases, or in capitals. Examples
    with one task and one target make a *case*, and share their truth. `0` may mean "no" in one task only.
    """
    numbers: dict[tuple[str, int], int] = {}
    pairs = zip(joined.tasks, joined.targets.tolist(), strict=True)
    cases = np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs])
    targets = [*joined.ledger.targets, ()]
    forms = [targets[target] for _, target in numbers]

    truths: dict[int, int] = {}
    for case, label, examples in _commonest_answers(cases, joined.labels, scores == 1):
        if forms[case] and case not in truths:
            # What is accepted for one target again and again is its text, as "yes" is for the index 1.
            is_form = label in forms[case] or examples > 1
            if is_form or _spells_one_of(label, forms[case], joined.ledger.texts.labels):
                truths[case] = label

    # Where nobody was right, the truth is the first form that nobody was marked wrong for.
    is_open = ~np.isin(cases, list(truths))
    ruled_out = {answer[:2] for answer in _commonest_answers(cases, joined.labels, (scores == 0) & is_open)}
    for case in np.unique(cases[is_open]).tolist():
        possible = [form for form in forms[case] if (case, form) not in ruled_out]
        truths[case] = next(iter(possible or forms[case]), ABSTAIN)
    return np.array([truths[case] for case in cases.tolist()], dtype=np.int32)


def _commonest_answers(cases: Ints, labels: Ints, counted: NDArray[np.bool_]) -> list[tuple[int, int, int]]:
    """Each case with each label of its counted answers, and on how many examples. Most answers go first."""
    members, examples = np.nonzero(counted & (labels != ABSTAIN))
    # A pair of numbers is sorted as one: first × width + second.
    width = int(labels.max()) + 2
    example_labels, answers = np.unique(examples * width + labels[members, examples], return_counts=True)
    example, label = np.divmod(example_labels, width)
    case_labels, places, example_counts = np.unique(
        cases[example] * width + label, return_inverse=True, return_counts=True
    )
    order = np.argsort(-np.bincount(places, answers), kind="stable")
    columns = (*np.divmod(case_labels[order], width), example_counts[order])
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _spells_one_of(label: int, forms: Sequence[int], texts: Sequence[str]) -> bool:
    def bare(code: int) -> str:
        return _PUNCTUATION.sub("", loose_form(texts[code]))

    near = [form for form in forms if abs(len(texts[label]) - len(texts[form])) <= _MOST_PUNCTUATION]
    return any(bare(label) == bare(form) for form in near)


def _obstacles(joined: Joined, truths: Ints, scores: Floats) -> Iterator[str]:
    """The reasons why a vote would not be judged as the tool judges."""
    names, labels, texts = joined.names, joined.labels, joined.ledger.texts
    is_judged = ~np.isnan(scores)
    yield from joined.ledger.objects
    for member, example in np.argwhere(is_judged & (scores != 0) & (scores != 1)):
        yield (
            f"{quoted(names[member])} has the score {scores[member, example]:g} on "
            f"{quoted(joined.ids[example])}, which is neither right nor wrong"
        )
    if (untargeted := np.flatnonzero(is_judged.any(axis=0) & (truths == ABSTAIN))).size:
        yield f"{len(untargeted):,} examples, such as {quoted(joined.ids[untargeted[0]])}, have no truth"
    if (differing := np.argwhere(is_judged & ((labels == truths) != (scores == 1)))).size:
        member, example = differing[0]
        answer, truth = map(quoted, texts.spelt([labels[member, example], truths[example]]))
        is_accepted = scores[member, example]
        verdict = f"accepted for {truth}" if is_accepted else "rejected, though as a label it is the truth"
        yield (
            f"comparing the answers with one form of the truth misses {len(differing):,} of the "
            f"{is_judged.sum():,} verdicts. On {quoted(joined.ids[example])}, the answer {answer} of "
            f"{quoted(names[member])} was {verdict}. `scores=False` votes all the same, by that comparison"
        )
    by_task = defaultdict(list)
    for example, task in enumerate(joined.tasks):
        by_task[task].append(example)
    for task, examples in by_task.items():
        if has_one_truth(Votes(labels[:, examples], truths[examples], ())):
            truth = quoted(texts.labels[truths[examples[0]]])
            yield f"every truth{f' of {quoted(task)}' if task else ''} is {truth}, which a vote would learn"


def _scores_notes(joined: Joined, unscored: list[int], scores: Floats) -> Iterator[str]:
    """Notes on a scored pool. It is refused if the members without logged scores cannot be given any."""
    if names := listed(joined.names[member] for member in unscored):
        if np.isnan(scores[unscored]).all() or joined.ledger.objects:
            raise VotesackError(f"the logs of {names} have no scores, nor truths to compare the answers with")
        if (scores > 1).any() or (scores < 0).any():
            raise VotesackError(
                f"the logs of {names} have no scores, unlike the others; score or remove them"
            )
        yield f"The logs of {names} have no scores, so an answer gets 1 if it equals the truth, and else 0."
    is_blank = (joined.labels == ABSTAIN) & (joined.labels != ABSTAIN).any(axis=1, keepdims=True)
    for name, count in zip(joined.names, (is_blank & (scores > np.nanmin(scores))).sum(axis=1), strict=True):
        if count:
            yield (
                f"{count:,} answers of {quoted(name)} are blank, though not scored lowest. A blank is never "
                "served, so selection underrates it; if they are answers, remove its column from votes.csv."
            )
