"""Whether the joined answers can be voted on, or only their scores can be used."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._formats.logs.confidences import are_confidences, doubtful_members
from votesack._formats.logs.joining import Joined
from votesack._formats.logs.truths import agreeing_forms
from votesack._formats.suspects import has_one_truth
from votesack._plugin.errors import VotesackError, listed, quoted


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
