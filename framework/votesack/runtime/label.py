"""`label`: give each row of a file a label, by a saved ensemble or under a promise, and say what it cost."""

import json
import logging
import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from votesack.config import Config, as_user_error
from votesack.data.call import Tokens
from votesack.data.text import as_text
from votesack.display import Line, Tabulation
from votesack.errors import VotesackError, listed, quoted
from votesack.io import outputs
from votesack.io.files import ConfigSource
from votesack.io.outputs import PoolFolder
from votesack.plugin.metric import Metric
from votesack.policy.ensemble import Ensemble
from votesack.runtime.job import (
    BatchJob,
    RecordingProgress,
    Show,
    amount,
    check_of,
    check_prices,
    cost_text,
    with_samples,
)
from votesack.runtime.labeller import ENDED, DistinctRows, EndedEarlyError, Labeller, PromisingLabeller
from votesack.runtime.lineup import loaded, recorded_mean_cost
from votesack.runtime.member import Member, read_models, tokens_in
from votesack.runtime.roster import changes_in, members_of
from votesack.runtime.rows import ID, Row, Truths, chat_in
from votesack.runtime.tables import Data, Dataset, Spool, needed_columns, refuse_clashes, write_rows
from votesack.selection.frontier import curve_of_imitations
from votesack.selection.labelling import PILOT_MONEY, CheaperMember, LabellingPlan
from votesack.selection.page import PageTarget, ReportPage, check_page
from votesack.selection.report import UNIT_OF_COST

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
    report: PageTarget | None = None,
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
        report: A file or a stream for a page on what was saved and what is risked, as for `select`.
    """
    with as_user_error():
        request = _LabelOptions.model_validate({"promise": promise, "seed": seed})
    if (ensemble is None) == (reference is None) or (reference is None) != (promise is None):
        raise VotesackError("give either an `ensemble`, or a `reference` and a `promise`")
    if report and dry_run:
        raise VotesackError("report: a `dry_run` labels nothing, so it has no page")
    check_page(report)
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
    check_prices(members, max_spend)
    for change in changes_in(members, saved, check) if saved else ():
        warnings.warn(change, stacklevel=2)
    compared = saved.priority[0] if saved else reference
    rival = next(member for member in members if member.name == compared)
    with closing(Spool()) as rows:
        dataset = Dataset(data, rows, needed_columns(models), Truths(None), keeps_faulty=True)
        open_job = partial(BatchJob, folder, dataset, members, check, max_spend)
        if saved:
            if absent := [name for name in saved.inputs if name not in Row.fromkeys(dataset.titles)]:
                raise VotesackError(f"{dataset.source}: the ensemble needs the column {listed(absent)}")
            if dry_run:
                return Labelling(f"{_quote_for_ensemble(saved, dataset)} Nobody was called.")
            with open_job(whole=saved.service.serves_replies) as job:
                labeller = Labeller(job, rival)
                result = _labelled(labeller, partial(labeller.run, saved), progress, keep_labels)
            if report:
                _ensemble_page(result, labeller, saved).write(report)
            return replace(result, statement=f"{result}.{_GO_ON * job.has_ended_early}")

        refuse_clashes(models, dataset.titles, dataset.source)
        distinct = DistinctRows(dataset, rival, rng := np.random.default_rng(request.seed))
        sample = [dataset[number] for number in distinct.numbers[:_ROWS_FOR_PRICES]]
        price, candidates = _prices(members, rival, sample)
        plan = LabellingPlan(rival.name, candidates, distinct.copies, request.promise or 1, rng)
        if dry_run:
            return Labelling(f"{_quote_for_promise(plan, rival, price)} Nobody was called.")
        with open_job(whole=check.matching.extracts) as job:
            labeller = PromisingLabeller(job, rival, distinct, plan)
            result = _with_promise(_labelled(labeller, labeller.label_all, progress, keep_labels), labeller)
        if report:
            _promise_page(result, labeller).write(report)
        return result


def _labelled(
    labeller: Labeller, work: Callable[[], None], show: Show | None, keep_labels: bool
) -> Labelling:
    """Do the work, and write labels.csv. The result has only the first clause of its statement."""
    job, rows = labeller.job, len(labeller.dataset)
    with job.reporting(labeller.progress, show), suppress(EndedEarlyError):
        work()
    progress = labeller.progress()
    notes = [*job.faults(), *(job.notes_on_the_cap() if job.has_ended_early else ())]
    for fault in notes:
        _log.warning("%s", fault)
    is_complete = not (job.has_ended_early or progress.failed_calls)
    result = Labelling("", is_complete=is_complete, progress=progress, notes=notes)
    with outputs.writing(job.folder), TemporaryFile(dir=job.folder) as table:
        write_rows(table, _lines(labeller, result, keep_labels))
        # A partial run must not replace the only copy of a finished run's labels.
        with suppress(FileNotFoundError), (job.folder / _LABELS).open("rb") as earlier:
            if job.has_ended_early and not any(ENDED.encode() in line for line in earlier):
                outputs.LABELS.write(job.folder / _EARLIER_LABELS, earlier)
                notes.append(f"The labels of the last finished run are now in {_EARLIER_LABELS}.")
        outputs.LABELS.write(job.folder / _LABELS, table)
    count = f"{rows:,} {'row' if rows == 1 else 'rows'}"
    if (labelled := sum(result.members.values())) < rows:
        count = f"{labelled:,} of {count}"
        notes.append("Where a row has no label, the column 'problem' says why.")
    return replace(result, statement=f"Labelled {count} for {cost_text(result.cost, progress)}")


def _lines(labeller: Labeller, result: Labelling, keep_labels: bool) -> Iterator[Sequence[Any]]:
    """The lines of labels.csv. It adds them up in the result as it goes."""
    dataset, costs, members = labeller.dataset, labeller.costs(), Counter[str]()
    yield [ID, "label", "member", "confidence", "cost", "problem"]
    for number, cost in enumerate(costs.tolist()):
        label, member, confidence, problem = labeller[number]
        if label is not None:
            members[member or ""] += 1
        if keep_labels:
            result.labels.append(sys.intern(label) if type(label) is str else label)
        row_id = as_text(dataset[number].get(dataset.id_title)) if dataset.id_title else number + 1
        yield [row_id, as_text(label), member, confidence and round(confidence, 6), f"{cost:.12g}", problem]
    result.cost = math.fsum(costs)
    result.members = dict(members.most_common())


def _with_promise(result: Labelling, labeller: PromisingLabeller) -> Labelling:
    """The result with its promise, if that can be made, and with the notes on the plan."""
    job, plan, name = labeller.job, labeller.plan, labeller.reference.title
    if not job.has_ended_early:
        result.notes += [*_keep_the_pilot(labeller), *_notes_on(labeller)]
    if job.has_ended_early or labeller.owed:
        return replace(result, statement=f"{result}. No promise is made, since calls are missing.{_GO_ON}")
    claim = f"All the labels are from {name}."
    if plan.test.is_kept.any():
        compared = f" in the format {json.dumps(found.spec)}" if (found := labeller.matching.format) else ""
        claim = (
            f"At least {100 * plan.promise:.10g}% of the labels are what {name} would have said{compared}, "
            "with 90% confidence."
        )
    alone = plan.bills(labeller, is_mended=True).alone
    saving = f"where {name} alone would have cost about {amount(alone, not job.spending.in_money)}"
    return replace(
        result, statement=f"{result}, {saving}. {claim}", promise=plan.promise, reference_cost=alone
    )


def _keep_the_pilot(labeller: PromisingLabeller) -> Iterator[str]:
    """Write the pilot's pool and an ensemble, unless the folder has the user's own. Gives the notes."""
    if (pilot := labeller.pilot) and (ensemble := labeller.plan.ensemble()):
        yield from (f"In the pilot, {note}" for note in pilot.notes_on_members())
        folder = labeller.job.folder
        pool, receipt = PoolFolder(folder, is_recording=True), folder / _RECEIPT
        files = [pool.members, pool.votes, folder / _ENSEMBLE]
        with outputs.writing(receipt):
            ours = receipt.read_text("utf-8").split() if receipt.exists() else []
            if set(outputs.digests_of(files)) <= set(ours):
                pilot.write(pool)
                ensemble.save(files[-1])
                outputs.write_atomically(receipt, "\n".join(outputs.digests_of(files)))
                yield f"{_ENSEMBLE} is for the next file. It asks {listed(ensemble.members)}."
            else:
                yield "The folder has a pool or an ensemble of yours, so the pilot's were not written."


def _notes_on(labeller: PromisingLabeller) -> Iterator[str]:
    if (plan := labeller.plan).setback:
        rows = "for the rest" if plan.test.is_kept.any() else "alone"
        yield f"The reference was used {rows}, since {plan.setback}."
    for label in labeller.underrepresented():
        yield (
            f"The test suggests that many rows which the reference calls {quoted(label)} have another "
            "label. The promise is about all rows together, so a rare label needs a higher one."
        )


def _prices(
    members: list[Member], reference: Member, rows: list[Row]
) -> tuple[float | None, dict[str, CheaperMember]]:
    """The reference's list price, and the other members with theirs as a share of that."""
    prices = {member.origin: _list_price(member, rows) for member in members if not member.sample}
    price = prices.pop(reference.origin)
    candidates = {
        member.name: CheaperMember(own / price if own and price else 0.0, member.connector.samples)
        for member, own in prices.items()
    }
    return price, {} if price == 0 else candidates


def _list_price(member: Member, rows: Sequence[Row]) -> float | None:
    """A guess at the mean cost of a call, if the config tells. It takes replies to be short."""
    if member.connector.input_per_million is None:
        return member.connector.cost
    prices = member.connector.token_prices(None)
    requests = [member.request(row, chat_in(row)) for row in rows]
    read = np.mean(list(map(tokens_in, requests)))
    written = min(_USUAL_REPLY, (member.client.most_tokens(requests[0]) or Tokens(0, math.inf)).written)
    return float(read * prices.read + written * prices.written) / 1e6


def _quote_for_ensemble(ensemble: Ensemble, dataset: Dataset) -> str:
    rows = len(dataset) - len(dataset.faults)
    bill = f"{'about' if ensemble.expected else 'at most'} {amount(rows * recorded_mean_cost(ensemble))}"
    return f"At the prices that the ensemble was chosen with, {rows:,} rows would cost {bill}."


def _quote_for_promise(plan: LabellingPlan, reference: Member, price: float | None) -> str:
    rows, name = len(plan.test.is_kept), reference.title
    sentences = [f"The reference would label every row, since {plan.setback}."]
    if plan.members:
        # An unknown price may take all the pilot's money.
        others = sum(plan.cost_of([member]) or math.inf for member in plan.members)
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


def _page(result: Labelling, labeller: Labeller, alone: float | None, risk: str, detail: str) -> ReportPage:
    """What both kinds of page say. `alone` is the rival's cost for the whole file, if a saving is claimed."""
    job, rows, labelled = labeller.job, len(labeller.dataset), sum(result.members.values())
    # A run that ended early has paid for only some of the rows.
    paid_for = max(labelled, 1) if job.has_ended_early else rows
    shares = Tabulation(
        {"member": name or "(a vote)", ">labels": f"{count:,}", ">share": f"{count / labelled:.1%}"}
        for name, count in result.members.items()
    )
    return ReportPage(
        subject="This labelling",
        description=f"It has labelled {labelled:,} of {rows:,} rows." + _GO_ON * job.has_ended_early,
        rival=labeller.reference.name,
        unit="rows",
        cost=result.cost / paid_for,
        rival_cost=alone and alone / rows,
        catch=f"but leaves {rows - labelled:,} of {rows:,} rows without a label" * (labelled < rows),
        risk=risk,
        risks=[Line(detail)],
        members=[shares],
        curve=None,
        assumptions=[
            f"Where {labeller.reference.name} was not asked, its cost is an estimate.",
            UNIT_OF_COST if job.spending.in_money else "No member has a price, so costs are seconds.",
        ],
        notes=len(result.notes),
    )


def _ensemble_page(result: Labelling, labeller: Labeller, ensemble: Ensemble) -> ReportPage:
    risk = "The risk is not known, since the ensemble has no estimate against true answers."
    if (expected := ensemble.expected) and expected.estimate:
        metric = Metric.of(expected.metric)
        value, low, high = map(metric.formatted, expected.estimate)
        risk = (
            f"When the ensemble was chosen, its {metric.heading} on new examples was estimated at {value}. "
            f"With 95% confidence, the true figure is between {low} and {high}."
        )
    name, detail = labeller.reference.name, "No label in this file was checked."
    if expected and (own := expected.overall.get(name)) and own.checked and not own.scores:
        risk += f" {name} alone was right on {own.right / own.checked:.2%} of {own.checked:,} examples."
    alone = labeller.reference_cost(ensemble.costs[ensemble.members.index(name)])
    page = _page(result, labeller, alone if result.is_complete else None, risk, detail)
    alike = "These rows are like the examples that the ensemble was chosen on."
    return replace(page, assumptions=[alike, *page.assumptions])


def _promise_page(result: Labelling, labeller: PromisingLabeller) -> ReportPage:
    name, plan = labeller.reference.name, labeller.plan
    if result.promise is None:
        risk = "No promise is made, since calls are missing."
    elif plan.test.is_kept.any():
        risk = (
            f"At most {round(1000 * (1 - result.promise), 6):g} in 1,000 labels differ from what {name} "
            "would have said, with 90% confidence."
        )
    else:
        risk = f"All the labels are from {name}, so none differs from what it said."
    detail = (
        f"The promise asked for is that {100 * plan.promise:.10g}% of the labels are those of {name}. It is "
        "about this file as a whole, so the rows of a rare label may differ more often."
    )
    page = _page(result, labeller, result.reference_cost, risk, detail)
    trusted = f"The answers of {name} are taken as right. The promise is about agreement, not accuracy."
    return replace(
        page,
        savings=[Line("The cost is the whole bill, with the calls for learning and for testing.")],
        curve=curve_of_imitations(plan.pool) if plan.members else None,
        assumptions=[trusted, *page.assumptions],
    )
