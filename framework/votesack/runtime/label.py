"""`label`: give each row of a file a label, by a saved ensemble or under a promise, and say what it cost."""

import json
import logging
import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from votesack.config import Config, as_user_error
from votesack.data.call import Tokens
from votesack.data.text import ID_TITLE, as_text, fold
from votesack.errors import VotesackError, listed, quoted
from votesack.io import outputs
from votesack.io.files import ConfigSource
from votesack.io.outputs import PoolFolder
from votesack.plugin.answer_format import Matching
from votesack.policy.ensemble import Ensemble
from votesack.runtime.check import Check
from votesack.runtime.job import (
    BatchJob,
    RecordingProgress,
    amount,
    check_of,
    open_job,
    refuse_bad_cap,
    refuse_unknown_prices,
    with_samples,
)
from votesack.runtime.labeller import ENDED, DistinctRows, EndedEarlyError, Labeller, PromisingLabeller
from votesack.runtime.lineup import loaded, recorded_mean_cost
from votesack.runtime.member import Member, read_models, tokens_in
from votesack.runtime.roster import changes_in, members_of
from votesack.runtime.rows import ID, Row, Truths, chat_in
from votesack.runtime.tables import Data, Dataset, Spool, needed_columns, refuse_clashes, write_rows
from votesack.selection.labelling import PILOT_MONEY, CheaperMember, LabellingPlan

_LABELS, _EARLIER_LABELS, _ENSEMBLE = "labels.csv", "labels-earlier.csv", "ensemble.json"
# It holds the digests of the pool and the ensemble that we wrote, and may therefore replace.
_RECEIPT = ".votesack-label"
_GO_ON = " Run it again to go on."
# Enough to tell how long the prompts are.
_ROWS_FOR_PRICES = 200
# In tokens, where `max_tokens` allows more.
_USUAL_REPLY = 100

_log = logging.getLogger("votesack")


@dataclass
class Labelling:
    """What `label` gave a file. As text, it is the command's closing statement.

    Attributes:
        labels: In the data's order, with None where labels.csv says why there is none.
        cost: The whole file's bill, with what earlier runs paid towards it. `progress` has this run's.
        promise: The share of the labels that is what the reference would have said. None if none is claimed.
        reference_cost: About what the reference alone would have cost.
        members: By member, how many of the labels are its own.
        is_complete: Whether no further run is needed.
    """

    statement: str
    labels: list[Any] = field(default_factory=list, repr=False)
    cost: float = 0.0
    promise: float | None = None
    reference_cost: float | None = None
    members: dict[str, int] = field(default_factory=dict)
    is_complete: bool = False
    progress: RecordingProgress | None = None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.statement


class _LabelOptions(Config):
    promise: Annotated[float, Field(gt=0, le=1)] | None
    seed: Annotated[int, Field(ge=0)]


def label(
    config: ConfigSource,
    data: Data,
    out: str | os.PathLike[str],
    ensemble: str | os.PathLike[str] | Ensemble | None = None,
    reference: str | None = None,
    promise: float | None = None,
    max_spend: float | None = None,
    seed: int = 0,
    *,
    dry_run: bool = False,
    keep_labels: bool = True,
    overrides: Iterable[str] = (),
    progress: Callable[[RecordingProgress], None] | None = None,
) -> Labelling:
    """Label every row, and write labels.csv. Other arguments are `record`'s, whose cache it shares.

    Args:
        ensemble: A saved one, or a result's, to decide each row.
        reference, promise: In its place: a trusted member, and the share of this file's labels that must be
            what it would have said, in at least 90% of runs. The folder also gets a pool and an ensemble.
        seed: For the order of the rows, and for which of them are tested.
        dry_run: Only say what it will cost.
        keep_labels: Turn it off to leave the result's `labels` empty, so that long ones take no memory.
    """
    with as_user_error():
        request = _LabelOptions.model_validate({"promise": promise, "seed": seed})
    if (ensemble is None) == (reference is None) or (reference is None) != (promise is None):
        raise VotesackError("give either an `ensemble`, or a `reference` and a `promise`")
    refuse_bad_cap(max_spend)
    models, config_folder = read_models(config, overrides)
    models.refuse_unknown("reference", reference)
    # Answers are compared with each other, and never scored.
    models = (models.with_one_sample(reference) if reference else models).model_copy(update={"judge": None})
    folder, saved = Path(out), None if ensemble is None else loaded(ensemble)
    outputs.LABELS.check(folder / _LABELS, Path(data) if isinstance(data, str | os.PathLike) else None)
    check = check_of(models, config_folder)
    members = (
        list(members_of(saved.members, models, lambda name: Member(name, models, config_folder)).values())
        if saved
        else with_samples(models, config_folder)
    )
    refuse_unknown_prices(members, max_spend)
    for change in changes_in(members, saved, check) if saved else ():
        warnings.warn(change, stacklevel=2)
    with closing(Spool()) as rows:
        dataset = Dataset(data, rows, needed_columns(models), Truths(None), keeps_faulty=True)
        run = _Run(
            dataset, members, check, folder, max_spend, progress or (lambda _: None), dry_run, keep_labels
        )
        if saved:
            return run.by_ensemble(saved)
        refuse_clashes(models, dataset.titles, dataset.source)
        return run.under_promise(str(reference), request.promise or 1, request.seed)


@dataclass
class _Run:
    """`label`, once its arguments are checked."""

    dataset: Dataset
    members: list[Member]
    check: Check
    folder: Path
    cap: float | None
    show: Callable[[RecordingProgress], None]
    is_dry: bool
    keeps_labels: bool

    def by_ensemble(self, ensemble: Ensemble) -> Labelling:
        dataset = self.dataset
        if absent := [name for name in ensemble.inputs if name not in Row.fromkeys(dataset.titles)]:
            raise VotesackError(f"{dataset.source}: the ensemble needs the column {listed(absent)}")
        if self.is_dry:
            rows = len(dataset) - len(dataset.faults)
            mean = recorded_mean_cost(ensemble)
            return Labelling(
                f"At the prices that the ensemble was chosen with, {rows:,} rows would cost "
                f"{'about' if ensemble.expected else 'at most'} {amount(rows * mean)}. Nobody was called."
            )
        with self._opened(whole=ensemble.service.serves_replies) as (job, labels):
            labeller = Labeller(job, dataset, self.members, labels, self.show)
            result = self._finished(labeller, partial(labeller.run, ensemble))
        return replace(result, statement=f"{_outcome(result, len(dataset))}.{_GO_ON * job.has_ended_early}")

    def under_promise(self, name: str, promise: float, seed: int) -> Labelling:
        reference = next(member for member in self.members if member.name == name)
        distinct = DistinctRows(self.dataset, reference, rng := np.random.default_rng(seed))
        sample = [self.dataset[number] for number in distinct.numbers[:_ROWS_FOR_PRICES].tolist()]
        prices = {member.origin: _list_price(member, sample) for member in self.members if not member.sample}
        price = prices.pop(reference.origin)
        candidates = {
            member.name: CheaperMember(own / price if own and price else 0.0, member.connector.samples)
            for member, own in prices.items()
            if price != 0
        }
        plan = LabellingPlan(name, candidates, distinct.copies, promise, rng)
        if self.is_dry:
            return Labelling(f"{_foreseen(plan, reference, price, candidates)} Nobody was called.")
        with self._opened(whole=self.check.matching.extracts) as (job, labels):
            labeller = PromisingLabeller(
                job, self.dataset, self.members, labels, self.show, reference, distinct, plan
            )
            with closing(labeller):
                result = self._finished(labeller, labeller.label_all)
                if not job.has_ended_early:
                    result.notes += self._kept_for_next_time(labeller, plan)
        outcome = _outcome(result, len(self.dataset))
        if job.has_ended_early or labeller.owed:
            return replace(
                result, statement=f"{outcome}. No promise is made, since calls are missing.{_GO_ON}"
            )
        alone = plan.bills(labeller, is_mended=True).alone
        statement = (
            f"{outcome}, where {reference.title} alone would have cost about {_priced(alone, result)}. "
            f"{_claim(promise, reference, plan, labeller.matching)}"
        )
        return replace(result, statement=statement, promise=promise, reference_cost=alone)

    @contextmanager
    def _opened(self, *, whole: bool) -> Iterator[tuple[BatchJob, Spool]]:
        with (
            open_job(self.folder, self.members, self.check, self.cap, whole=whole) as job,
            closing(Spool(self.folder)) as labels,
        ):
            yield job, labels

    def _finished(self, labeller: Labeller, work: Callable[[], None]) -> Labelling:
        """Do the work, and write labels.csv. The result has no statement yet."""
        job, result = labeller.job, Labelling("")
        with job.reporting(labeller.progress), suppress(EndedEarlyError):
            work()
        result.progress = progress = labeller.progress()
        self.show(progress)
        result.notes = [*job.faults(), *(job.notes_on_the_cap() if job.has_ended_early else ())]
        for fault in result.notes:
            _log.warning("%s", fault)
        with outputs.writing(self.folder), TemporaryFile(dir=self.folder) as table:
            write_rows(table, self._rows(labeller, result))
            if job.has_ended_early and self._has_saved_finished_labels():
                result.notes.append(f"The labels of the last finished run are now in {_EARLIER_LABELS}.")
            outputs.LABELS.write(self.folder / _LABELS, table)
        if sum(result.members.values()) < len(self.dataset):
            result.notes.append("Where a row has no label, the column 'problem' says why.")
        result.is_complete = not (job.has_ended_early or progress.failed_calls)
        return result

    def _has_saved_finished_labels(self) -> bool:
        """Copy labels.csv aside if a finished run wrote it, so that a partial one loses nothing."""
        with suppress(FileNotFoundError), (self.folder / _LABELS).open("rb") as earlier:
            if not any(ENDED.encode() in line for line in earlier):
                outputs.LABELS.write(self.folder / _EARLIER_LABELS, earlier)
                return True
        return False

    def _rows(self, labeller: Labeller, result: Labelling) -> Iterator[Sequence[Any]]:
        """The lines of labels.csv. It adds them up in the result as it goes."""
        titles = [title for title in self.dataset.titles if ID_TITLE.fullmatch(fold(title))]
        ids = ID if ID in titles else next(iter(titles), None)
        costs, members = labeller.costs(), Counter[str]()
        yield [ID, "label", "member", "confidence", "cost", "problem"]
        for number, cost in enumerate(costs):
            label, member, confidence, problem = labeller[number]
            if label is not None:
                members[member or ""] += 1
            if self.keeps_labels:
                result.labels.append(sys.intern(label) if type(label) is str else label)
            row_id = as_text(self.dataset[number].get(ids)) if ids else number + 1
            figures = confidence and round(confidence, 6), f"{cost:.12g}"
            yield [row_id, as_text(label), member, *figures, problem]
        result.cost, result.members = math.fsum(costs), dict(members.most_common())

    def _kept_for_next_time(self, labeller: PromisingLabeller, plan: LabellingPlan) -> Iterator[str]:
        """Write the pilot's pool and an ensemble, unless the folder has the user's own. Gives the notes."""
        if (pilot := labeller.pilot) and (ensemble := plan.ensemble()):
            yield from (f"In the pilot, {note}" for note in pilot.notes_on_members())
            pool, receipt = PoolFolder(self.folder, is_recording=True), self.folder / _RECEIPT
            files = [pool.members, pool.votes, self.folder / _ENSEMBLE]
            with outputs.writing(receipt):
                ours = receipt.read_text("utf-8").split() if receipt.exists() else []
                if set(outputs.digests_of(files)) <= set(ours):
                    pilot.write(pool)
                    ensemble.save(files[-1])
                    outputs.write_atomically(receipt, "\n".join(outputs.digests_of(files)))
                    yield f"{_ENSEMBLE} is for the next file. It asks {listed(ensemble.members)}."
                else:
                    yield "The folder has a pool or an ensemble of yours, so the pilot's were not written."
        yield from _notes_on(plan, labeller)


def _outcome(result: Labelling, rows: int) -> str:
    labelled = sum(result.members.values())
    count = f"{rows:,}" if labelled == rows else f"{labelled:,} of {rows:,}"
    perhaps = result.progress and result.progress.maybe_spent
    more = f" and perhaps {_priced(perhaps, result)} more" if perhaps else ""
    return f"Labelled {count} {'row' if rows == 1 else 'rows'} for {_priced(result.cost, result)}{more}"


def _priced(cost: float, result: Labelling) -> str:
    return amount(cost) + (" s" if result.progress and result.progress.is_timed else "")


def _list_price(member: Member, rows: Sequence[Row]) -> float | None:
    """A guess at the mean cost of a call, if the config tells. It takes replies to be short."""
    if member.connector.input_per_million is None:
        return member.connector.cost
    prices = member.connector.token_prices(None)
    requests = [member.request(row, chat_in(row)) for row in rows]
    read = np.mean(list(map(tokens_in, requests)))
    written = min(_USUAL_REPLY, (member.client.most_tokens(requests[0]) or Tokens(0, math.inf)).written)
    return float(read * prices.read + written * prices.written) / 1e6


def _foreseen(
    plan: LabellingPlan, reference: Member, price: float | None, candidates: Mapping[str, CheaperMember]
) -> str:
    """What a dry run says."""
    rows, name = len(plan.test.is_kept), reference.title
    sentences = [f"The reference would label every row, since {plan.setback}."]
    if plan.members:
        # An unknown price may take all the pilot's money.
        others = sum(math.prod(candidates[member]) or math.inf for member in plan.members)
        share = plan.pilot_rows / rows + min(PILOT_MONEY, others * plan.pilot_rows / rows)
        bill = f"{share:.1%} of what {name} alone would" if price is None else amount(share * rows * price)
        sentences = [
            f"The pilot asks {listed([reference.name, *plan.members])} about at most {plan.pilot_rows:,} of "
            f"the {rows:,} distinct rows, and costs up to about {bill}."
        ]
    if price is not None:
        sentences.append(f"{name} alone would cost about {amount(rows * price)}.")
    if reference.connector.input_per_million is not None:
        sentences.append(f"Replies of over {_USUAL_REPLY} tokens, and images, would cost more.")
    return " ".join(sentences)


def _claim(promise: float, reference: Member, plan: LabellingPlan, matching: Matching) -> str:
    if not plan.test.is_kept.any():
        return f"All the labels are from {reference.title}."
    compared = ""
    if found := matching.format:
        compared = f" in the format {json.dumps(found.spec)}"
    return (
        f"At least {100 * promise:.10g}% of the labels are what {reference.title} would have said{compared}, "
        "with 90% confidence."
    )


def _notes_on(plan: LabellingPlan, labeller: PromisingLabeller) -> Iterator[str]:
    if plan.setback:
        rows = "for the rest" if plan.test.is_kept.any() else "alone"
        yield f"The reference was used {rows}, since {plan.setback}."
    for label in labeller.underrepresented():
        yield (
            f"The test suggests that many rows which the reference calls {quoted(label)} have another "
            "label. The promise is about all rows together, so a rare label needs a higher one."
        )
