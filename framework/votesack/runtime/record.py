"""One run, from a config and a table of prompts to the two tables."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from votesack.data.examples import Inputs
from votesack.data.pool import Pool
from votesack.data.text import loose_form
from votesack.errors import VotesackError, listed, quoted
from votesack.io.files import ConfigSource
from votesack.io.inputs import column_of, guessed_kind
from votesack.io.outputs import PoolFolder, storable, writing
from votesack.io.pool import read_pool
from votesack.io.tables.table import TableSource
from votesack.plugin.featurizer import Featurizer
from votesack.runtime.background import BackgroundLoop
from votesack.runtime.cache import Asker, Spending, open_cache
from votesack.runtime.config import JUDGED, ModelsConfig, read_models
from votesack.runtime.dataset import MESSAGES, Dataset, Spool
from votesack.runtime.judge import Grader
from votesack.runtime.member import Member
from votesack.runtime.results import (
    REFERENCE,
    Results,
    members_table,
    mixed_units,
    refuse_clashes,
    votes_rows,
    write_rows,
)
from votesack.runtime.rows import ID, PROMPT, TRUTH, Template, as_text
from votesack.runtime.scheduler import Scheduler

# MERGED What a recording tells its user: its progress, and what is missing or odd at its end.


@dataclass(frozen=True)
class RecordingProgress:
    """How far `record` has come. As text, it is one line.

    Attributes:
        rows_done: Those that are complete, or on which a call failed.
        calls: The replies that this run has fetched; cached ones do not count.
        failed_calls: Those that failed after all their retries.
        spent: By this run, in the prices' unit; or in seconds, if `is_timed`.
        maybe_spent: What else it may be charged, for calls that timed out or came without a count of tokens.
    """

    rows: int
    rows_done: int
    calls: int
    failed_calls: int
    spent: float
    maybe_spent: float
    is_timed: bool

    def __str__(self) -> str:
        failed = f", {self.failed_calls:,} failed" if self.failed_calls else ""
        return f"{self.rows_done:,} of {self.rows:,} rows, {self._bill}{failed}"

    @property
    def _bill(self) -> str:
        unit = " s" if self.is_timed else ""
        more = f" and perhaps {_amount(self.maybe_spent)}{unit} more" if self.maybe_spent else ""
        return f"{_calls(self.calls)} for {_amount(self.spent)}{unit}{more}"


def progress_of(
    dataset: Dataset, scheduler: Scheduler, asker: Asker, spending: Spending
) -> RecordingProgress:
    return RecordingProgress(
        rows=len(dataset),
        rows_done=scheduler.rows_done,
        calls=asker.calls,
        failed_calls=sum(health.failed_calls for health in asker.health.values()),
        spent=spending.spent,
        maybe_spent=spending.maybe_spent,
        is_timed=not spending.in_money,
    )


def notes_on(
    dataset: Dataset, scheduler: Scheduler, asker: Asker, spending: Spending, results: Results
) -> tuple[list[str], list[str]]:
    """Why rows are missing; and what else there is to know."""
    faults = list(_on_failures(dataset, scheduler, asker))
    if results.rows.count < len(dataset):
        faults += _on_the_cap(scheduler, asker, spending)
    if 0 < (complete := results.rows.count) < len(dataset):
        faults.append(
            f"The tables hold the {complete:,} complete rows of {len(dataset):,}. Run it again for the rest: "
            "only the missing calls are made."
        )
    return faults, [*results.notes(), *_on_costs(asker, spending, results), *_on_truths(dataset, results)]


def _on_failures(dataset: Dataset, scheduler: Scheduler, asker: Asker) -> Iterator[str]:
    for member, health in asker.health.items():
        if count := health.failed_calls:
            yield f"{_calls(count)} to {member.title} failed; the first: {health.first_cause}"
    if asker.given_up:
        yield asker.given_up
    elif scheduler.incomplete and any(health.failed_calls for health in asker.health.values()):
        names = [
            as_text(dataset[number].get(ID)) or str(number + 1) for number in sorted(scheduler.incomplete)
        ]
        yield f"The incomplete rows, by {'id' if ID in dataset.titles else 'number'}: {listed(names)}."


def _on_the_cap(scheduler: Scheduler, asker: Asker, spending: Spending) -> Iterator[str]:
    for member in spending.unbounded:
        yield (
            f"`max_spend` has no room for a call to {member.title}, which could cost any amount. Give it "
            "`max_tokens` in its `params` or, for images and files, a `cost` that none of its calls passes."
        )
    if not spending.cap:
        if scheduler.needed_for_a_row is not None:
            yield "With `max_spend=0`, only cached answers are used."
    elif scheduler.needed_for_a_row is not None and not spending.unbounded:
        used = _amount(spending.spent + spending.maybe_spent)
        yield (
            f"The run stopped at `max_spend`: it has used {used} of {_amount(spending.cap)}, and another "
            f"row could cost {_amount(scheduler.needed_for_a_row)}."
        )
    elif asker.met_cap:
        yield "Some calls were left out to keep `max_spend`."


def _on_costs(asker: Asker, spending: Spending, results: Results) -> Iterator[str]:
    if results.is_timed:
        yield "No member has a price, so costs are the measured seconds of a call."
    for member in asker.health:
        if member.is_judge and spending.in_money and not member.has_price and member.connector.chats:
            yield "The judge has no price, so the spend leaves its calls out."


def _on_truths(dataset: Dataset, results: Results) -> Iterator[str]:
    if results.is_scored and TRUTH in dataset.titles:
        yield f"The truths are in the column '{REFERENCE}', so that the scores count."
    if results.without_truth and not results.is_scored:
        yield f"{results.without_truth:,} rows have no truth; select with `infer_truth` or `reference`."


def _calls(count: int) -> str:
    return "1 call" if count == 1 else f"{count:,} calls"


def _amount(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 1000 else f"{amount:.4g}"


_HOW_TO_GO_ON = (
    "The answers are kept: a later run goes on from there, and `max_spend=0` writes the complete rows."
)

_log = logging.getLogger("votesack")


@dataclass(frozen=True)
class Recording:
    """A run whose tables are written. Unlike a pool, it holds no answer in memory."""

    folder: PoolFolder
    dataset: Dataset
    results: Results
    progress: RecordingProgress
    notes: list[str]


@contextmanager
def recording(
    source: ConfigSource,
    data: TableSource,
    out: str | os.PathLike[str],
    max_spend: float | None,
    overrides: Iterable[str],
    show: Callable[[RecordingProgress], None] | None,
) -> Iterator[Recording]:
    """All that can be checked is, before the first call. The folder is ours until the context ends."""
    if max_spend is not None and not (isinstance(max_spend, Real) and 0 <= max_spend < math.inf):
        raise VotesackError(f"max_spend: should be 0 or more, not {quoted(max_spend)}")
    config, config_folder = read_models(source, overrides)
    path, folder = Path(out), PoolFolder(Path(out), is_recording=True)
    if isinstance(data, str | os.PathLike) and folder.holds(Path(data)):
        raise VotesackError(f"out: the pool would overwrite its own data, {quoted(str(data))}")
    folder.check()
    with TemporaryFile() as rows:
        dataset = Dataset(data, Spool(rows), _needed_columns(config), None if config.judge else config.labels)
        refuse_clashes(list(config.members), dataset.titles, dataset.source, is_scored=bool(config.judge))
        members = [Member.named(name, config, config_folder) for name in config.members]
        grader = Grader(config, config_folder, has_truth=TRUTH in dataset.titles) if config.judge else None
        judge = grader.judge if grader else None
        _refuse_unknown_prices(members, judge, max_spend)
        if judge is None:
            _warn_of_a_misnamed_truth(dataset, config.labels)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        # Beside the pool, since the usual temporary folder may be held in memory.
        with open_cache(path) as cache, TemporaryFile(dir=path) as answers, TemporaryFile(dir=path) as votes:
            everyone = [*members, judge] if judge else members
            spending = Spending(max_spend, everyone)
            asker = Asker(everyone, cache, spending, whole=judge is not None)
            results = Results(members, Spool(answers), grader)
            scheduler = Scheduler(dataset, members, grader, asker, spending, results)
            progress = _run(
                scheduler, everyone, lambda: progress_of(dataset, scheduler, asker, spending), show
            )
            faults, remarks = notes_on(dataset, scheduler, asker, spending, results)
            remarks += _unused_prompts(config)
            if not results.rows.count:
                raise VotesackError("\n".join(["no row is complete, so no tables were written.", *faults]))
            members_file = members_table(results)
            write_rows(votes, votes_rows(dataset, results))
            folder.write(members_file, votes)
            for fault in faults:
                _log.warning("%s", fault)
            yield Recording(folder, dataset, results, progress, [*faults, *remarks])


def _run(
    scheduler: Scheduler,
    everyone: Sequence[Member],
    progress: Callable[[], RecordingProgress],
    show: Callable[[RecordingProgress], None] | None,
) -> RecordingProgress:
    def tick() -> None:
        if show:
            show(progress())

    try:
        with closing(BackgroundLoop(member.client for member in everyone)) as loop:
            loop.run(scheduler.run, tick)
    except KeyboardInterrupt:
        _log.warning("Interrupted at %s. %s", progress(), _HOW_TO_GO_ON)
        raise
    except VotesackError as error:
        if progress().calls:
            raise VotesackError(f"{error}\nThat was at {progress()}. {_HOW_TO_GO_ON}") from None
        raise
    tick()
    return progress()


def _needed_columns(config: ModelsConfig) -> list[str]:
    """Functions take `prompt`, unless the config's template, which their judge sees, does without it."""
    usual = Template(config.template).columns
    needed = [PROMPT] if PROMPT in usual else []
    has_model_as_judge = config.judge and config.judge.chats
    for connector in config.members.values():
        if connector.chats or has_model_as_judge:
            needed += Template(connector.template).columns if connector.template else usual
    if config.judge and config.judge.template:
        needed += [name for name in Template(config.judge.template).columns if name not in (JUDGED, PROMPT)]
    return list({name.casefold(): name for name in needed}.values())


def _warn_of_a_misnamed_truth(dataset: Dataset, labels: Sequence[str] | None) -> None:
    """Members can see every other column."""
    if labels and TRUTH not in dataset.titles:
        forms = set(map(loose_form, labels))
        for title, value in dataset[0].items():
            if title != ID and loose_form(as_text(value)) in forms:
                _log.warning("There is no column 'truth'. If %s holds the truth, rename it.", quoted(title))


def _unused_prompts(config: ModelsConfig) -> Iterator[str]:
    if not any(connector.chats for connector in config.members.values()):
        for key in sorted(config.model_fields_set & {"system", "template"}):
            yield f"The config's `{key}` is not used: a function gets the row itself."


def _refuse_unknown_prices(members: Sequence[Member], judge: Member | None, max_spend: float | None) -> None:
    priced = [member for member in members if member.has_price]
    for member in (*members, judge):
        if member is None or member.has_price:
            continue
        if priced and member.connector.chats and not member.is_judge:
            raise mixed_units(priced=priced[0], timed=member)
        if max_spend and (member.connector.chats or not member.is_judge):
            by_token = "`input_per_million` and `output_per_million`, or " if member.connector.chats else ""
            raise VotesackError(
                f"max_spend: {member.title} has no price, so its calls have no bound; give it {by_token}a "
                "`cost`, which may be 0, or a `cost_per_second`"
            )


# MERGED A recording as a pool.


def record(
    config: ConfigSource,
    data: TableSource | list[dict[str, Any]],
    out: str | os.PathLike[str],
    *,
    max_spend: float | None = None,
    overrides: Iterable[str] = (),
    progress: Callable[[RecordingProgress], None] | None = None,
) -> Pool:
    """Ask each member about each row, and write members.csv and votes.csv. Only what is new is paid for.

    A call that failed is tried again next time. Until then its row is left out or, if the prompt was to
    blame, the member's answer is blank. The pool's `notes` say so.

    Args:
        config: How each member is called. It may name code to run.
        data: A table with `prompt` or conversations, and perhaps `id`, `truth` and other columns, which the
            votes carry. It may be a list of rows.
        out: A folder for the two tables, and for the cache of calls.
        max_spend: The most that this run may spend, in the prices' unit. With 0, only the cache is used.
        overrides: Changes to the config, such as "members.small.concurrency=32".
        progress: Called several times a second.
    """
    table = _columns_of(data) if isinstance(data, list) else data
    with recording(config, table, out, max_spend, overrides, progress) as done:
        results = done.results
        lacks_truths = bool(results.without_truth) and not results.is_scored
        pool = read_pool(done.folder.members, done.folder.votes, infer_truth=lacks_truths)
        return replace(
            pool,
            table_notes=(*done.notes, *pool.table_notes),
            carried_inputs=_carried_inputs(done.dataset, results),
        )


def _columns_of(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    if not (rows and all(isinstance(row, Mapping) for row in rows)):
        raise VotesackError('data: a list should hold a mapping for each row, such as {"prompt": "Hello"}')
    titles = dict.fromkeys(title for row in rows for title in row)
    return {title: [row.get(title) for row in rows] for title in titles}


def _carried_inputs(dataset: Dataset, results: Results) -> Inputs | None:
    """The columns that can be inputs, as they would be read from the votes."""
    cells: dict[str, list[str]] = {title: [] for title in dataset.titles if title not in (TRUTH, MESSAGES)}
    for row in map(dataset.__getitem__, results.rows.numbers()):
        for title, column in cells.items():
            column.append(storable(as_text(row.get(title))))
    columns, featurizers = {}, {}
    for title, column in cells.items():
        options = {"kind": guessed_kind(title, column)}
        with suppress(VotesackError):
            columns[title] = column_of(column, Featurizer.of(options).takes, title, range(len(column)))
            featurizers[title] = options
    return Inputs(columns, featurizers) if columns else None
