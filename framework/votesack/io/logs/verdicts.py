"""Whether the joined answers can be voted on, or only their scores can be used."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from votesack.data.examples import ABSTAIN, Votes
from votesack.data.text import loose_form
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.logs.join import Joined
from votesack.io.suspects import has_one_truth

# MERGED Whether a table's column `score` is credit for each answer. Classifiers call their confidence so too.

# Free text seldom equals its reference, and seldom comes twice. Labels do far more often than this.
_OFTEN_EXACT = 0.1
_OFTEN_REPEATED = 0.5


def doubtful_members(joined: Joined) -> list[str]:
    return [
        name
        for name, member in joined.members.items()
        if "score" in member.figures and any(run.setup.scores_may_be_confidences for run in member.runs)
    ]


def are_confidences(joined: Joined, names: list[str]) -> bool:
    # Both are members × examples.
    scores = np.array([joined.members[name].figures["score"] for name in names])
    labels = np.array([joined.members[name].labels for name in names])
    is_known = ~np.isnan(scores) & (labels != ABSTAIN)
    if not is_known.any() or set(np.unique(scores[is_known])) == {0, 1}:
        return False
    if (joined.first_forms == ABSTAIN).all():
        return _repeat(labels) and _are_probabilities(scores)
    is_exact = (labels == joined.first_forms) & is_known
    are_labels = is_exact.sum() >= _OFTEN_EXACT * is_known.sum() or (is_exact.any() and _repeat(labels))
    return bool(are_labels and not (_top_scores(scores[is_exact], scores) and _go_by_answer(labels, scores)))


def _repeat(labels: Ints) -> bool:
    """Whether each member mostly gives answers that it gave before, of several kinds."""
    distinct = max(len(np.unique(own)) for own in labels)
    return bool(1 < distinct <= _OFTEN_REPEATED * labels.shape[1])


def _are_probabilities(scores: Floats) -> bool:
    """A rubric from 0 to 1 has a few steps, such as 0, ½ and 1."""
    values = np.unique(scores[~np.isnan(scores)])
    return bool(values[0] > 0 and values[-1] <= 1 and len(values) > 2)


def _top_scores(of_exact: Floats, scores: Floats) -> bool:
    """Credit is given in full for an exact answer, and for some other answer it is not."""
    top = np.nanmax(scores)
    return bool(top % 1 == 0 and np.nanmin(scores) < top and (of_exact == top).all())


def _go_by_answer(labels: Ints, scores: Floats) -> bool:
    """Whether members with the same answer to an example get the same score, as they would credit."""
    order = np.argsort(labels, axis=0)
    is_same_answer = np.diff(np.take_along_axis(labels, order, axis=0), axis=0) == 0
    gaps = np.abs(np.diff(np.take_along_axis(scores, order, axis=0), axis=0))
    return not (gaps[is_same_answer] > 0).any()


# MERGED Finds the one form of each target that agrees best with the tool's verdicts. No answer is changed.
#
# A log's target is seldom spelt as an answer is: it may be an index, a list of aliases, or in capitals.
# Examples of one task with one target make a *case*, and share their truth.

_MARKS = re.compile(r"[\W_]+")
# Quotes, a fence or a currency sign add no more characters than this. It spares comparing whole essays.
_MOST_MARKS = 20


def agreeing_forms(
    joined: Joined, labels: Ints, accepted: NDArray[np.bool_], rejected: NDArray[np.bool_]
) -> Ints:
    """By example: the code of its truth. The arrays are members × examples."""
    cases, forms = _cases(joined)
    truths: dict[int, int] = {}
    for case, label, examples in _commonest_answers(cases, labels, accepted):
        if forms[case] and case not in truths:
            # What is accepted for one target again and again is its text, as "yes" is for the index 1.
            is_form = label in forms[case] or examples > 1
            if is_form or _spells_one_of(label, forms[case], joined.labels.texts):
                truths[case] = label

    # Where nobody was right, the truth is the first form that nobody was marked wrong for.
    is_open = np.array([case not in truths for case in range(len(forms))])[cases]
    ruled_out = {(case, label) for case, label, _ in _commonest_answers(cases, labels, rejected & is_open)}
    for case in np.unique(cases[is_open]).tolist():
        possible = [form for form in forms[case] if (case, form) not in ruled_out]
        truths[case] = next(iter(possible or forms[case]), ABSTAIN)
    return np.array([truths[case] for case in cases.tolist()], dtype=np.int32)


def _cases(joined: Joined) -> tuple[Ints, list[tuple[int, ...]]]:
    """Each example's case, and each case's forms. The target `0` may mean "no" in one task only."""
    numbers: dict[tuple[str, int], int] = {}
    pairs = zip(joined.tasks, joined.targets.tolist(), strict=True)
    cases = np.array([numbers.setdefault(pair, len(numbers)) for pair in pairs])
    return cases, [joined.forms[target] if target >= 0 else () for _, target in numbers]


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
    return any(
        abs(len(texts[label]) - len(texts[form])) <= _MOST_MARKS and _bare(texts[label]) == _bare(texts[form])
        for form in forms
    )


def _bare(text: str) -> str:
    return _MARKS.sub("", loose_form(text))


@dataclass
class Judged:
    """It has the truths for a pool of votes, or else the scores."""

    notes: list[str]
    scored_members: list[str]
    """Those whose logs hold the tool's verdicts."""
    truths: Ints | None = None
    """By example: a label's code."""
    scores: Floats | None = None
    """Members × examples."""


def judge(joined: Joined, wants_scores: bool | None) -> Judged:
    scored, notes = _scored_members(joined, wants_scores)
    if joined.objects and (wants_scores is False or not scored):
        raise VotesackError(
            f"{joined.objects[0]}, which is no label; take the label out of it, or score each answer"
        )
    if not scored and not wants_scores:
        kind = "This is a pool of votes, since the logs hold no verdicts."
        return Judged([kind, *notes], scored, truths=joined.first_forms)

    # Both are members × examples.
    labels = np.array([member.labels for member in joined.members.values()])
    unknown = np.full(len(joined.ids), np.nan)
    scores = np.array(
        [own.figures["score"] if name in scored else unknown for name, own in joined.members.items()]
    )
    truths = agreeing_forms(joined, labels, scores == 1, scores == 0)
    verdicts = np.count_nonzero(~np.isnan(scores))
    is_unscored = np.array([name not in scored for name in joined.members])
    scores[is_unscored] = _marks(joined, labels, truths)[is_unscored]

    obstacle = "as was asked" if wants_scores else next(_obstacles(joined, labels, truths, scores), None)
    if obstacle and wants_scores is not False:
        kind = f"This is a scored pool, so one member's answer is served whole: {obstacle}."
        notes += [*_about_marks(joined, is_unscored, scores), *_blank_yet_scored(joined, labels, scores)]
        return Judged([kind, *notes], scored, scores=scores)
    if obstacle:
        kind = "This is a pool of votes, as was asked: an answer is right only if it equals the truth."
    else:
        kind = f"This is a pool of votes: the answers, as logged, give all {verdicts:,} of the verdicts."
    return Judged([kind, *notes, *_respelt(joined, truths)], scored, truths=truths)


def _scored_members(joined: Joined, wants_scores: bool | None) -> tuple[list[str], list[str]]:
    """Their names, and notes."""
    scored = [name for name, member in joined.members.items() if "score" in member.figures]
    if wants_scores or not (doubtful := doubtful_members(joined)):
        return scored, []
    if not are_confidences(joined, doubtful):
        return scored, ["Took the scores as each answer's merit. If they are confidences, title them so."]
    return [name for name in scored if name not in doubtful], [
        f"Ignored the scores of {listed(doubtful)}, which look like confidences. If so, title the column "
        "'confidence'; if not, `scores=True` goes by them."
    ]


def _marks(joined: Joined, labels: Ints, truths: Ints) -> Floats:
    """Members × examples: 1 for an answer that equals the truth, as it was logged or as it is spelt now."""
    is_asked = np.array([member.rows >= 0 for member in joined.members.values()])
    is_right = (labels == truths) | (labels == joined.first_forms)
    return np.where(is_asked & (truths != ABSTAIN), is_right, np.nan)


def _obstacles(joined: Joined, labels: Ints, truths: Ints, scores: Floats) -> Iterator[str]:
    """The reasons why a vote would not be judged as the tool judges."""
    names, is_judged = list(joined.members), ~np.isnan(scores)
    yield from joined.objects
    if (partial := np.argwhere(is_judged & (scores != 0) & (scores != 1))).size:
        member, example = partial[0]
        yield (
            f"{quoted(names[member])} has the score {scores[member, example]:g} on "
            f"{quoted(joined.ids[example])}, which is neither right nor wrong"
        )
    if (untargeted := np.flatnonzero(is_judged.any(axis=0) & (truths == ABSTAIN))).size:
        yield f"{len(untargeted):,} examples, such as {quoted(joined.ids[untargeted[0]])}, have no truth"
    if (differing := np.argwhere(is_judged & ((labels == truths) != (scores == 1)))).size:
        member, example = differing[0]
        answer, truth = joined.labels.spelt(np.array([labels[member, example], truths[example]]))
        verdict = (
            f"accepted for {quoted(truth)}"
            if scores[member, example]
            else "rejected, though as a label it is the truth"
        )
        yield (
            f"comparing the answers with one form of the truth misses {len(differing):,} of the "
            f"{is_judged.sum():,} verdicts. On {quoted(joined.ids[example])}, the answer {quoted(answer)} of "
            f"{quoted(names[member])} was {verdict}. `scores=False` votes all the same, by that comparison"
        )
    by_task = defaultdict(list)
    for example, task in enumerate(joined.tasks):
        by_task[task].append(example)
    for task, examples in by_task.items():
        if has_one_truth(Votes(labels[:, examples], truths[examples], ())):
            truth = joined.labels.texts[truths[examples[0]]]
            within = f" of {quoted(task)}" if task else ""
            yield f"every truth{within} is {quoted(truth)}, which a vote would learn"


def _about_marks(joined: Joined, is_unscored: NDArray[np.bool_], scores: Floats) -> list[str]:
    """For the members of a scored pool whose logs have no scores: a note, or a refusal."""
    if not (
        unscored := listed(name for name, lacks in zip(joined.members, is_unscored, strict=True) if lacks)
    ):
        return []
    if np.isnan(scores[is_unscored]).all() or joined.objects:
        raise VotesackError(f"the logs of {unscored} have no scores, nor truths to compare the answers with")
    if (scores > 1).any() or (scores < 0).any():
        raise VotesackError(f"the logs of {unscored} have no scores, unlike the others; score or remove them")
    return [f"The logs of {unscored} have no scores, so an answer gets 1 if it equals the truth, and else 0."]


def _blank_yet_scored(joined: Joined, labels: Ints, scores: Floats) -> Iterator[str]:
    is_blank = (labels == ABSTAIN) & (labels != ABSTAIN).any(axis=1, keepdims=True)
    counts = (is_blank & (scores > np.nanmin(scores))).sum(axis=1)
    for name, count in zip(joined.members, counts.tolist(), strict=True):
        if count:
            yield (
                f"{count:,} answers of {quoted(name)} are blank, though not scored lowest. A blank is never "
                "served, so selection underrates it; if they are answers, remove its column from votes.csv."
            )


def _respelt(joined: Joined, truths: Ints) -> Iterator[str]:
    for example in np.flatnonzero(truths != joined.first_forms).tolist():
        if truths[example] not in joined.forms[joined.targets[example]]:
            target, truth = joined.labels.spelt(np.array([joined.first_forms[example], truths[example]]))
            yield f"Truths are spelt as accepted answers are: {quoted(target)} is written {quoted(truth)}."
            return


def figures_apart(joined: Joined, judged: Judged, figures: Floats, *, are_shares: bool) -> Iterator[str]:
    """A note for each member whose figure in the pool is not the mean of all its logged scores."""
    style = ".2%" if are_shares else ".4g"
    by_name = dict(zip(joined.members, figures, strict=True))
    for name in judged.scored_members:
        scores = np.concatenate([run.figures.get("score", []) for run in joined.members[name].runs])
        scores = scores[~np.isnan(scores)]
        if not math.isclose(scores.mean(), by_name[name]):
            logged_style = style if scores.max() <= 1 else ".4g"
            yield (
                f"{quoted(name)} scores {scores.mean():{logged_style}} on the {len(scores):,} answers in its "
                f"log, and {by_name[name]:{style}} here."
            )
