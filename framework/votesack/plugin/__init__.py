"""What the authors of plugins import: the interfaces, and the data that crosses them."""

from votesack._data.answer import Answers
from votesack._data.budget import Budget
from votesack._data.choices import choice_letters, weigh_choices
from votesack._data.closed_labels import FEW_LABELS
from votesack._data.digests import checksum_of
from votesack._data.discs import largest_groups
from votesack._data.entries import Entries, Entry, Setup
from votesack._data.examples import Points, SparseVotes, Votes
from votesack._data.inputs import InputColumn, Inputs
from votesack._data.loose import loose_form
from votesack._data.scores import Scores
from votesack._data.sheet import Sheet
from votesack._data.tokens import Tokens
from votesack._data.types import Floats, Ints, Members
from votesack._interfaces.capabilities import BatchScoring, Bounding, Counting, Screening
from votesack._interfaces.classifier import Classifier
from votesack._interfaces.connector import CallError, Client, Connector, Forward, Reply, Request
from votesack._interfaces.constraint import Constraint, Restriction
from votesack._interfaces.featurizer import Features, Featurizer, SparseFeatures
from votesack._interfaces.metric import Metric, Outcomes
from votesack._interfaces.objective import Goal, Objective, Scorer
from votesack._interfaces.provider import Provider, Tables
from votesack._interfaces.reader import LogFile, Reader
from votesack._interfaces.rule import Ask, Batch, Panel, Policy, Rule, Verdict, Verdicts
from votesack._plugin.config import Config
from votesack._plugin.errors import DeclinedError
from votesack._plugin.registry import hookimpl
from votesack._search.clock import checkpoint, off_the_clock
from votesack._search.search import Candidate, Search
from votesack._search.selector import Enumerating, Proving, Searching, Selector, Stop
from votesack._serve.disc import Disc
from votesack._serve.vote import Vote
from votesack._statistics.beta_binomial import accuracy_prior
from votesack._statistics.logistic import LogisticRegression
from votesack._statistics.newton import Expansion, minimise

__all__ = [
    "FEW_LABELS",
    "Answers",
    "Ask",
    "Batch",
    "BatchScoring",
    "Bounding",
    "Budget",
    "CallError",
    "Candidate",
    "Classifier",
    "Client",
    "Config",
    "Connector",
    "Constraint",
    "Counting",
    "DeclinedError",
    "Disc",
    "Entries",
    "Entry",
    "Enumerating",
    "Expansion",
    "Features",
    "Featurizer",
    "Floats",
    "Forward",
    "Goal",
    "InputColumn",
    "Inputs",
    "Ints",
    "LogFile",
    "LogisticRegression",
    "Members",
    "Metric",
    "Objective",
    "Outcomes",
    "Panel",
    "Points",
    "Policy",
    "Provider",
    "Proving",
    "Reader",
    "Reply",
    "Request",
    "Restriction",
    "Rule",
    "Scorer",
    "Scores",
    "Screening",
    "Search",
    "Searching",
    "Selector",
    "Setup",
    "Sheet",
    "SparseFeatures",
    "SparseVotes",
    "Stop",
    "Tables",
    "Tokens",
    "Verdict",
    "Verdicts",
    "Vote",
    "Votes",
    "accuracy_prior",
    "checkpoint",
    "checksum_of",
    "choice_letters",
    "hookimpl",
    "largest_groups",
    "loose_form",
    "minimise",
    "off_the_clock",
    "weigh_choices",
]
