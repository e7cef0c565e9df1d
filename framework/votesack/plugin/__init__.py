"""What the authors of plugins import: the interfaces, and the data that crosses them."""

from votesack.config import Config
from votesack.data.answer import Answers, choice_letters, weigh_choices
from votesack.data.budget import Budget
from votesack.data.call import CallError, Tokens
from votesack.data.examples import FEW_LABELS, InputColumn, Inputs, Points, Scores, SparseVotes, Votes
from votesack.data.sheet import Sheet
from votesack.data.text import checksum_of, digest_of, loose_form
from votesack.data.types import Floats, Ints, Members
from votesack.errors import DeclinedError
from votesack.plugin.answer_format import AnswerFormat, Matching
from votesack.plugin.classifier import Classifier
from votesack.plugin.clock import checkpoint, off_the_clock, time_limited
from votesack.plugin.connector import Client, Connector, Forward, Reply, Request
from votesack.plugin.constraint import Constraint, Restriction
from votesack.plugin.disc import Disc, largest_groups
from votesack.plugin.featurizer import Features, Featurizer, SparseFeatures
from votesack.plugin.learner import Fit, Goal, Learned, Learner, cached_method, measured_on, memoised
from votesack.plugin.metric import Metric, Outcomes
from votesack.plugin.objective import BatchScoring, Bounding, Counting, Objective, Pruning, Scorer, Screening
from votesack.plugin.provider import Provider, Tables
from votesack.plugin.reader import Entries, Entry, LogFile, Reader, Setup
from votesack.plugin.registry import hookimpl
from votesack.plugin.rule import Ask, Batch, Panel, Policy, Rule, Verdict, Verdicts, Vote
from votesack.plugin.selector import Candidate, Enumerating, Proving, Search, Searching, Selector, Stop
from votesack.statistics import Expansion, LogisticRegression, accuracy_prior, minimise

__all__ = [
    "FEW_LABELS",
    "AnswerFormat",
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
    "Fit",
    "Floats",
    "Forward",
    "Goal",
    "InputColumn",
    "Inputs",
    "Ints",
    "Learned",
    "Learner",
    "LogFile",
    "LogisticRegression",
    "Matching",
    "Members",
    "Metric",
    "Objective",
    "Outcomes",
    "Panel",
    "Points",
    "Policy",
    "Provider",
    "Proving",
    "Pruning",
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
    "cached_method",
    "checkpoint",
    "checksum_of",
    "choice_letters",
    "digest_of",
    "hookimpl",
    "largest_groups",
    "loose_form",
    "measured_on",
    "memoised",
    "minimise",
    "off_the_clock",
    "time_limited",
    "weigh_choices",
]
