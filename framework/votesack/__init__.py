"""Find the most accurate voting ensemble within a budget.

The names exported here are the public interface. They load on first use, so that `--help` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from votesack._budget import Budget as Budget
    from votesack._capabilities import BatchScoring as BatchScoring
    from votesack._capabilities import Bounding as Bounding
    from votesack._capabilities import Counting as Counting
    from votesack._capabilities import Proving as Proving
    from votesack._capabilities import Screening as Screening
    from votesack._classifier import Classifier as Classifier
    from votesack._clock import checkpoint as checkpoint
    from votesack._clock import off_the_clock as off_the_clock
    from votesack._discs import largest_groups as largest_groups
    from votesack._errors import DeclinedError as DeclinedError
    from votesack._errors import VotesackError as VotesackError
    from votesack._experiments.records import Run as Run
    from votesack._experiments.report import report as report
    from votesack._experiments.running import run as run
    from votesack._experiments.schema import schema as schema
    from votesack._experiments.store import load_runs as load_runs
    from votesack._frontier import frontier as frontier
    from votesack._io.members import read_pool as read_pool
    from votesack._objective import Objective as Objective
    from votesack._objective import Scorer as Scorer
    from votesack._plots import plot_frontier as plot_frontier
    from votesack._pnk import pnk as pnk
    from votesack._pool import Points as Points
    from votesack._pool import Pool as Pool
    from votesack._pool import Votes as Votes
    from votesack._provider import Provider as Provider
    from votesack._provider import Tables as Tables
    from votesack._registry import hookimpl as hookimpl
    from votesack._registry import plugins as plugins
    from votesack._result import Estimate as Estimate
    from votesack._result import Result as Result
    from votesack._result import Score as Score
    from votesack._search import Candidate as Candidate
    from votesack._search import Progress as Progress
    from votesack._search import Search as Search
    from votesack._select import score as score
    from votesack._select import select as select
    from votesack._selector import Selector as Selector
    from votesack._selector import Stop as Stop
    from votesack._serving.ensemble import Ensemble as Ensemble
    from votesack._serving.ensemble import load as load
    from votesack._serving.rules import Disc as Disc
    from votesack._serving.rules import Vote as Vote
    from votesack._theory import Theory as Theory
    from votesack._theory import fit_beta as fit_beta
    from votesack._theory import theory as theory
    from votesack._training.pools import make_pool as make_pool
    from votesack._training.voting_classifier import BudgetedVotingClassifier as BudgetedVotingClassifier
    from votesack._types import Floats as Floats
    from votesack._types import Ints as Ints
    from votesack._types import Members as Members

_EXPORTS = {
    "_budget": ["Budget"],
    "_capabilities": ["BatchScoring", "Bounding", "Counting", "Proving", "Screening"],
    "_classifier": ["Classifier"],
    "_clock": ["checkpoint", "off_the_clock"],
    "_discs": ["largest_groups"],
    "_errors": ["DeclinedError", "VotesackError"],
    "_experiments.records": ["Run"],
    "_experiments.report": ["report"],
    "_experiments.running": ["run"],
    "_experiments.schema": ["schema"],
    "_experiments.store": ["load_runs"],
    "_frontier": ["frontier"],
    "_io.members": ["read_pool"],
    "_objective": ["Objective", "Scorer"],
    "_plots": ["plot_frontier"],
    "_pnk": ["pnk"],
    "_pool": ["Points", "Pool", "Votes"],
    "_provider": ["Provider", "Tables"],
    "_registry": ["hookimpl", "plugins"],
    "_result": ["Estimate", "Result", "Score"],
    "_search": ["Candidate", "Progress", "Search"],
    "_select": ["score", "select"],
    "_selector": ["Selector", "Stop"],
    "_serving.ensemble": ["Ensemble", "load"],
    "_serving.rules": ["Disc", "Vote"],
    "_theory": ["Theory", "fit_beta", "theory"],
    "_training.pools": ["make_pool"],
    "_training.voting_classifier": ["BudgetedVotingClassifier"],
    "_types": ["Floats", "Ints", "Members"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
