"""Whether the joined answers can be voted on, or only their scores can be used."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._formats.logs.joining import Joined
from votesack._formats.logs.truths import agreeing_forms, first_forms
from votesack._formats.suspects import has_one_truth
from votesack._plugin.errors import VotesackError, listed, quoted


@dataclass
class Judged:
    """It has the truths for a pool of votes, or else the scores."""

    notes: list[str]
    truths: Ints | None = None
    """By example: a label's code."""
    scores: Floats | None = None
    """Members × examples."""


def judge(joined: Joined, wants_scores: bool | None) -> Judged:
    labels = np.array([member.labels for member in joined.members.values()])
    notes = [] if wants_scores else list(_confidences_set_aside(joined, labels))
    scores = _scores(joined)
    if joined.objects and (wants_scores is False or scores is None):
        raise VotesackError(
            f"{joined.objects[0]}, which is no label; take the label out of it, or score each answer"
        )
    if scores is None and not wants_scores:
        reason = "" if notes else ", since the logs hold no scores"
        return Judged([*notes, f"This is a pool of votes{reason}."], truths=first_forms(joined))
    if scores is None:
        scores = np.full(labels.shape, np.nan)
    truths = agreeing_forms(joined, labels, scores == 1, scores == 0)
    obstacle = "as was asked" if wants_scores else next(_obstacles(joined, labels, truths, scores), None)
    if obstacle and wants_scores is not False:
        notes.append(f"This is a scored pool, so one member's answer is served whole: {obstacle}.")
        notes += _marked_by_comparison(joined, labels, truths, scores)
        return Judged(notes, scores=scores)
    if obstacle:
        notes.append(
            "This is a pool of votes, as was asked. An answer is right only if it equals the truth, whatever "
            "its score."
        )
    else:
        verdicts = np.count_nonzero(~np.isnan(scores))
        notes.append(
            f"This is a pool of votes: the answers, as logged, give all {verdicts:,} of the verdicts."
        )
    return Judged([*notes, *_respelt(joined, truths)], truths=truths)


def _scores(joined: Joined) -> Floats | None:
    columns = [member.figures.get("score") for member in joined.members.values()]
    if all(column is None for column in columns):
        return None
    return np.array([np.full(len(joined.ids), np.nan) if column is None else column for column in columns])


def _confidences_set_aside(joined: Joined, labels: Ints) -> Iterator[str]:
    """Classifiers call their confidence a score too. Credit is different: an exact answer gets it in full."""
    doubtful = {
        name: member
        for name, member in joined.members.items()
        if "score" in member.figures and any(run.setup.scores_may_be_confidences for run in member.runs)
    }
    if not doubtful:
        return
    scores = np.array([member.figures["score"] for member in doubtful.values()])
    own_labels = labels[[name in doubtful for name in joined.members]]
    is_known = ~np.isnan(scores)
    of_exact = scores[(own_labels == first_forms(joined)) & (own_labels != ABSTAIN) & is_known]
    low, top = scores[is_known].min(), scores[is_known].max()
    are_marks = (low, top) == (0, 1) and not (scores[is_known] % 1).any()
    is_credit = top % 1 == 0 and low < top and (of_exact == top).all()
    if of_exact.size and not (are_marks or is_credit):
        for member in doubtful.values():
            del member.figures["score"]
            for run in member.runs:
                run.figures.pop("score", None)
        yield (
            f"Ignored the scores of {listed(doubtful)}, since they do not single out the answers that equal "
            "the truth. If they are confidences, title the column 'confidence'; `scores=True` goes by them."
        )


def _obstacles(joined: Joined, labels: Ints, truths: Ints, scores: Floats) -> Iterator[str]:
    """The reasons why a vote would not be judged as the tool judges."""
    names, is_judged = list(joined.members), ~np.isnan(scores)
    yield from joined.objects
    for member, example in np.argwhere(is_judged & (scores != 0) & (scores != 1))[:1]:
        yield (
            f"{quoted(names[member])} has the score {scores[member, example]:g} on "
            f"{quoted(joined.ids[example])}, which is neither right nor wrong"
        )
    if (untargeted := np.flatnonzero(is_judged.any(axis=0) & (truths == ABSTAIN))).size:
        yield f"{len(untargeted):,} examples, such as {quoted(joined.ids[untargeted[0]])}, have no truth"
    differing = np.argwhere(is_judged & ((labels == truths) != (scores == 1)))
    for member, example in differing[:1]:
        answer, truth = joined.labels.spelt(np.array([labels[member, example], truths[example]]))
        yield (
            f"comparing the answers with one form of the truth misses {len(differing):,} of the "
            f"{is_judged.sum():,} verdicts. On {quoted(joined.ids[example])}, the answer {quoted(answer)} of "
            f"{quoted(names[member])} was {'accepted' if scores[member, example] else 'rejected'} for "
            f"{quoted(truth)}. `scores=False` votes all the same, and goes by that comparison"
        )
    if has_one_truth(Votes(labels, truths, ())):
        yield f"every truth is {quoted(joined.labels.texts[truths[0]])}, so a vote would learn to say that"


def _marked_by_comparison(joined: Joined, labels: Ints, truths: Ints, scores: Floats) -> list[str]:
    """Fills in the scores of members that have none."""
    places = np.flatnonzero(np.isnan(scores).all(axis=1))
    if not (unscored := listed(np.array(list(joined.members))[places].tolist())):
        return []
    if (truths == ABSTAIN).all() or joined.objects:
        raise VotesackError(f"the logs of {unscored} have no scores, nor truths to compare the answers with")
    if (scores > 1).any() or (scores < 0).any():
        raise VotesackError(f"the logs of {unscored} have no scores, unlike the others; score or remove them")
    scores[places] = np.where(truths == ABSTAIN, np.nan, labels[places] == truths)
    return [f"The logs of {unscored} have no scores, so an answer gets 1 if it equals the truth, and else 0."]


def _respelt(joined: Joined, truths: Ints) -> Iterator[str]:
    logged = first_forms(joined)
    for example in np.flatnonzero(truths != logged).tolist():
        if truths[example] not in joined.forms[joined.targets[example]]:
            target, truth = joined.labels.spelt(np.array([logged[example], truths[example]]))
            yield f"Truths are spelt as accepted answers are: {quoted(target)} is written {quoted(truth)}."
            return


def figures_apart(joined: Joined, figures: Floats, *, are_shares: bool) -> Iterator[str]:
    """A note for each member whose figure in the pool is not the mean of all its logged scores."""
    style = ".2%" if are_shares else ".4g"
    for (name, member), figure in zip(joined.members.items(), figures, strict=True):
        scores = np.concatenate(
            [[], *(run.figures["score"] for run in member.runs if "score" in run.figures)]
        )
        scores = scores[~np.isnan(scores)]
        if scores.size and not math.isclose(scores.mean(), figure):
            logged_style = style if scores.max() <= 1 else ".4g"
            yield (
                f"{quoted(name)} scores {scores.mean():{logged_style}} on the {len(scores):,} answers in its "
                f"log, and {figure:{style}} here."
            )
