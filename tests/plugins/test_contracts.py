"""Every built-in, found from the registry, keeps its interface's contract; and wrong plugins do not."""

import inspect
import json
import random
from itertools import combinations
from typing import ClassVar

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier

import votesack
from votesack import plugin, testing
from votesack_plugins.selectors import Greedy, LocalSearch

FORECAST = {
    "inputs": {
        "size": {
            "featurizer": {"kind": "number", "means": [0], "spreads": [1]},
            "traits": [0],
            "scales": [0.1],
            "weights": [[[1]]],
        }
    },
    "members": {
        name: {"skill": 0.5, "skill_by_trait": [slope], "cost": 1, "cost_by_trait": [0]}
        for name, slope in zip("abc", (1, -1, 0), strict=True)
    },
}
OPTIONS = {
    "at-most": {"column": "vendor", "count": 1},
    "each": {"column": "accuracy", "limit": 0.85},
    "exclude": {"members": ["a"]},
    "include": {"members": ["a"]},
    "closed-form": {"classes": 4},
    "cost_matrix": {"costs": {"c0": {"c1": 5}}},
    ("rule", "average"): {"labels": ["c0", "c1"]},
    **{kind: {"positive": "c0"} for kind in ("f1", "precision", "recall", "average_precision")},
    "soft": {
        "labels": [],
        "bias": [0],
        "says": {name: {"bare": [[weight]]} for name, weight in zip("abc", (1, 1, 2), strict=True)},
    },
    ("rule", "cascade"): {
        "chain": [
            {"ask": "a", "share": 1},
            {
                "ask": "c",
                "share": 1,
                "stop_at": 0.8,
                "vote": {"labels": [], "bias": [0], "says": {name: {"bare": [[1]]} for name in "ac"}},
            },
            {
                "ask": "b",
                "share": 0.5,
                "vote": {"labels": [], "bias": [0], "says": {name: {"bare": [[1]]} for name in "abc"}},
            },
        ]
    },
    "disc": {"diameter": 2},
    "informed": {
        "forecast": FORECAST,
        "blends": {"a": {"weight": 1, "own": {"bare": [[0]]}}},
        "vote": {
            "labels": [],
            "bias": [0],
            "says": {
                "a": {"bare": [[1]], "table": [[0]], "edges": [0], "sureness": [[0.5, 3]]},
                "b": {"bare": [[1]]},
                "c": {"bare": [[1.5]]},
            },
        },
    },
    ("rule", "router"): {"forecast": FORECAST, "price": 0.01},
    "measured-points": {"diameter": 2},
    "multiclass": {"classes": 4},
    "simulated": {"classes": 4, "trials": 500},
    "sklearn": {"name": "ExtraTreeClassifier"},
    "spatial": {"diameter": 0.3, "trials": 200},
    "local-search": {"patience": 10},
    "stochastic": {"patience": 10, "min_passes": 5},
}


def every(role):
    entries = [
        entry for entry in votesack.plugins().kinds if entry.role == role and entry.package == "votesack"
    ]

    @pytest.fixture(params=entries, ids=lambda entry: entry.kind)
    def component(self, request):
        kind = request.param.kind
        return request.param.component(**OPTIONS.get((role, kind), OPTIONS.get(kind, {})))

    return component


class TestProviders(testing.ProviderContract):
    max_examples = 12
    provider = every("provider")


class TestLearners(testing.LearnerContract):
    max_examples = 20
    learner = every("learner")


class TestObjectives(testing.ObjectiveContract):
    max_examples = 10
    objective = every("objective")


class TestSelectors(testing.SelectorContract):
    max_examples = 4
    seconds = 0.06
    selector = every("selector")


class TestClassifiers(testing.ClassifierContract):
    classifier = every("classifier")


class TestRules(testing.RuleContract):
    max_examples = 15
    rule = every("rule")
    inputs: ClassVar = {"size": [-2, 3, None]}


class TestFeaturizers(testing.FeaturizerContract):
    max_examples = 10
    featurizer = every("featurizer")


class TestMetrics(testing.MetricContract):
    metric = every("metric")


class TestConstraints(testing.ConstraintContract):
    members: ClassVar = testing.ConstraintContract.members | {"vendor": ["x", "x", "y"]}
    constraint = every("constraint")


class Falling(votesack.plugin.Provider):
    kind: str = "falling"

    def table(self, n):
        return np.linspace(1, 0, n + 1)


class FirstCounts(votesack.plugin.Objective):
    kind: str = "first-counts"

    def bind(self, pool):
        return FirstCountsScorer(pool)


class FirstCountsScorer(votesack.plugin.Scorer):
    capabilities = (votesack.plugin.Bounding,)

    def error(self, members):
        return 1 - self.pool.accuracy[members[0]]

    def bound(self, chosen, candidates, seats):
        return 0.5


class Boastful(votesack.plugin.Selector):
    kind: str = "boastful"

    def run(self, search):
        search.consider(search.budget.affordable[:1])
        return votesack.plugin.Stop("proved", optimal=True)


class UpToThree(votesack.plugin.Selector):
    kind: str = "up-to-three"

    def run(self, search):
        for size in (1, 2, 3):
            for members in combinations(search.budget.affordable, size):
                search.consider(members)
        return votesack.plugin.Stop("proved", optimal=True)


class Dice(votesack.plugin.Selector):
    kind: str = "dice"

    def run(self, search):
        for member in random.sample(list(search.budget.affordable), len(search.budget.affordable)):
            search.consider([member])
        return votesack.plugin.Stop("done")


class Mean(votesack.plugin.Objective):
    """Right for up to two members, but for the named flaw."""

    kind: str = "mean"
    flaw: str = ""

    def bind(self, pool):
        scorer = MeanScorer(pool)
        scorer.flaw = self.flaw
        return scorer


class MeanScorer(votesack.plugin.Scorer):
    max_size = 2
    capabilities = (votesack.plugin.BatchScoring,)

    def error(self, members):
        assert len(members) <= 2
        return 1 - self.pool.accuracy[list(members)].mean()

    def accuracy(self, members):
        return self.error(members) if self.flaw == "accuracy" else 1 - self.error(members)

    def errors_with(self, base, candidates):
        base = range(len(base)) if self.flaw == "batch" else base
        return np.array([self.error([*base, candidate]) for candidate in candidates])


class Small(votesack.plugin.Provider):
    kind: str = "small"
    max_size: ClassVar[int] = 3

    def table(self, n):
        return np.linspace(0, 1, n + 1)


class Overshooting(Small):
    def limit(self, share):
        return 2 * share


class TestAnObjectiveWithASizeLimit(testing.ObjectiveContract):
    @pytest.fixture
    def objective(self):
        return Mean()


class TestAProviderWithASizeLimit(testing.ProviderContract):
    @pytest.fixture
    def provider(self):
        return Small()


class Unseeded(votesack.plugin.Classifier):
    kind: str = "unseeded"

    def build(self, seed):
        return DummyClassifier(strategy="uniform")


class FixedSeed(votesack.plugin.Classifier):
    kind: str = "fixed-seed"

    def build(self, seed):
        return DummyClassifier(strategy="uniform", random_state=0)


class Overconfident(LocalSearch):
    kind: str = "overconfident"

    def run(self, search):
        super().run(search)
        return votesack.plugin.Stop("proved", optimal=True)


class LoadedDice(votesack.plugin.Selector):
    kind: str = "loaded-dice"
    maker: str

    def run(self, search):
        rng = random.Random(0) if self.maker == "random" else getattr(np.random, self.maker)(0)
        search.consider([rng.choice(list(search.budget.affordable))])
        return votesack.plugin.Stop("done")


class WrongLimit(Small):
    def limit(self, share):
        return share**2


class TwoThirdsByPlurality(votesack.plugin.Provider):
    kind: str = "two-thirds"

    def table(self, n):
        return (3 * np.arange(n + 1) >= 2 * n).astype(float)

    def rule(self):
        return votesack.plugin.Vote()


class Unanimous(votesack.plugin.Objective):
    """Scores a unanimous vote, and serves plurality."""

    kind: str = "unanimous"
    needs: ClassVar = ("votes",)

    def bind(self, pool):
        return UnanimousScorer(pool)


class UnanimousScorer(votesack.plugin.Scorer):
    def error(self, members):
        return (self.pool.votes.codes[list(members)] != self.pool.votes.truth).any(axis=0).mean()


class Hasty(votesack.plugin.Vote):
    kind: str = "hasty"

    def bind(self, panel):
        policy = super().bind(panel)
        first = panel.order[0]
        policy.step = lambda answers: (
            votesack.plugin.Verdict(answers[first].label) if answers else votesack.plugin.Ask([first])
        )
        return policy


class Unweighted(votesack.plugin.Metric):
    kind: str = "unweighted"

    def value(self, outcomes):
        return np.mean(outcomes.decisions == outcomes.truth)


def test_the_rule_suite_fails_a_step_that_differs_from_its_batch(tmp_path):
    suite = testing.RuleContract()
    suite.shrink = False
    with pytest.raises(AssertionError, match="`step` and `run` must"):
        suite.test_every_driver_and_the_saved_file_decide_alike(Hasty(), tmp_path)


@pytest.mark.parametrize(
    ("check", "wrong", "message"),
    [
        (testing.ProviderContract().test_tables_are_valid_and_repeatable, Falling(), "non-decreasing"),
        (testing.ObjectiveContract().test_scores_are_finite_repeatable_and_ignore_order, FirstCounts(), "=="),
        (
            testing.ObjectiveContract().test_batches_and_bounds_agree_with_single_scores,
            FirstCounts(),
            "0.5 <=",
        ),
        (
            testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat,
            Boastful(),
            "an optimum that is none",
        ),
        (
            testing.ProviderContract().test_its_limit_and_standard_errors_make_sense,
            Overshooting(),
            "distribution",
        ),
        (
            testing.ObjectiveContract().test_scores_are_finite_repeatable_and_ignore_order,
            Mean(flaw="accuracy"),
            "must fall",
        ),
        (
            testing.ObjectiveContract().test_batches_and_bounds_agree_with_single_scores,
            Mean(flaw="batch"),
            "==",
        ),
        (
            testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat,
            UpToThree(),
            "that is none",
        ),
        (testing.SelectorContract().test_its_claims_are_true_and_its_runs_repeat, Dice(), "search.rng"),
        (testing.ClassifierContract().test_it_predicts_text_labels_repeatably, Unseeded(), "the same seed"),
        (
            testing.ClassifierContract().test_its_seed_reaches_whatever_is_random,
            FixedSeed(),
            "ignores its seed",
        ),
        (
            testing.SelectorContract().test_it_claims_no_optimum_that_it_merely_found,
            Overconfident(),
            "that is none",
        ),
        *(
            (testing.SelectorContract().test_it_has_no_seed_of_its_own, LoadedDice(maker=maker), "hard-coded")
            for maker in ("random", "default_rng", "RandomState")
        ),
        (testing.ProviderContract().test_its_limit_and_standard_errors_make_sense, WrongLimit(), "at k/n"),
        (
            testing.ProviderContract().test_its_rule_is_the_one_that_its_table_describes,
            TwoThirdsByPlurality(),
            "cannot give",
        ),
        (
            testing.ObjectiveContract().test_the_served_rule_is_the_scored_one,
            Unanimous(),
            "not the scored one",
        ),
        (
            testing.ObjectiveContract().test_the_served_rule_is_the_scored_one,
            votesack.plugin.Objective.of({"kind": "multiclass", "provider": TwoThirdsByPlurality()}),
            "not the scored one",
        ),
        (
            testing.MetricContract().test_a_weight_counts_like_repeats_and_credits_add_up,
            Unweighted(),
            "weights",
        ),
    ],
)
def test_each_suite_fails_a_wrong_plugin(check, wrong, message):
    check.__self__.shrink = False
    with pytest.raises((AssertionError, votesack.VotesackError), match=message):
        check(wrong)


# Planted bugs. Each goes into a plugin that is otherwise right, and some test of its suite must then fail.


class Planted(Exception):
    pass


def raising(*_):
    raise Planted


class Total(plugin.Objective):
    """The chance that all members are wrong. Its scorer offers every capability."""

    kind: str = "total"
    needs: ClassVar = ("accuracy",)

    def bind(self, pool):
        return TotalScorer(pool)


class TotalScorer(plugin.Scorer):
    mismatch = "Nothing serves it."
    capabilities = (
        plugin.BatchScoring,
        plugin.Screening,
        plugin.Bounding,
        plugin.Counting,
        plugin.Proving,
        plugin.Enumerating,
    )

    def error(self, members):
        return float(np.prod(np.sort(1 - self.pool.accuracy[list(members)])))

    def errors_with(self, base, candidates):
        return np.array([self.error([*base, candidate]) for candidate in candidates])

    def guesses_with(self, base, candidates):
        return np.array([self.error([*base, candidate]) for candidate in candidates])

    def bound(self, chosen, candidates, seats):
        return 0.0

    def miss(self, size):
        return np.eye(size + 1)[0]

    def scenarios(self, size):
        return np.ones(1), 1 - self.pool.accuracy[np.newaxis]

    def prove(self, search):
        for size in range(1, search.budget.max_size + 1):
            for members in combinations(search.budget.affordable, size):
                search.consider(members)
        yield np.inf

    score_all = prove


class First(plugin.Rule):
    kind: str = "first"

    def bind(self, panel):
        return FirstPolicy(panel)


class FirstPolicy(plugin.Policy):
    reads_details = False

    def step(self, answers):
        first = self.panel.order[0]
        return plugin.Verdict(answers[first].label) if answers else plugin.Ask([first])


class Hits(plugin.Metric):
    kind: str = "hits"

    def value(self, outcomes):
        return outcomes.mean(outcomes.decisions == outcomes.truth)


class Length(plugin.Featurizer):
    kind: str = "length"

    def fit(self, column):
        return self

    def transform(self, column):
        return np.array([[len(text) / 10] for text in column])


class NotFirst(plugin.Constraint):
    kind: str = "not-first"

    def bind(self, pool):
        return plugin.Restriction(barred=[0])


class Lines(plugin.Reader):
    kind: str = "lines"

    def claims(self, file):
        return file.suffix == ".jsonl"

    def read(self, file):
        for line in file.records():
            yield plugin.Entry(line["model"], line["id"], votesack.Answer(line["said"]), truth="yes")


class Yes(plugin.Connector):
    kind: str = "yes"
    cost: float = 1

    def bind(self, folder):
        return YesClient()


class YesClient(plugin.Client):
    model = "yes"

    def key(self, request):
        return request.messages

    async def call(self, request):
        return plugin.Reply("yes")

    def answer(self, request, reply):
        return votesack.Answer(reply.content)


class Seeded(plugin.Classifier):
    kind: str = "seeded"

    def build(self, seed):
        return DummyClassifier(strategy="uniform", random_state=seed)


class Plain(Greedy):
    kind: str = "plain"


class Cheapest(plugin.Learner):
    kind: str = "cheapest"

    def fit(self, pool, goal):
        return CheapestFit(pool, goal)


class CheapestFit(plugin.Fit):
    def policy(self, budget):
        member = budget.affordable[self.pool.cost[budget.affordable].argmin()]
        return plugin.Learned([member], plugin.Vote())


# By the class that gets the bug: its interfaces, its suite, and the component that the suite is given.
SOUND = {
    Small: ([plugin.Provider], testing.ProviderContract, Small),
    Cheapest: ([plugin.Learner], testing.LearnerContract, Cheapest),
    CheapestFit: ([plugin.Fit], testing.LearnerContract, Cheapest),
    Total: ([plugin.Objective], testing.ObjectiveContract, Total),
    TotalScorer: ([plugin.Scorer, *TotalScorer.capabilities], testing.ObjectiveContract, Total),
    Plain: ([plugin.Selector], testing.SelectorContract, Plain),
    First: ([plugin.Rule], testing.RuleContract, First),
    FirstPolicy: ([plugin.Policy], testing.RuleContract, First),
    Hits: ([plugin.Metric], testing.MetricContract, Hits),
    Length: ([plugin.Featurizer], testing.FeaturizerContract, Length),
    NotFirst: ([plugin.Constraint], testing.ConstraintContract, NotFirst),
    Lines: ([plugin.Reader], testing.ReaderContract, Lines),
    Yes: ([plugin.Connector], testing.ConnectorContract, Yes),
    YesClient: ([plugin.Client], testing.ConnectorContract, Yes),
    Seeded: ([plugin.Classifier], testing.ClassifierContract, Seeded),
}
# These are the core's own, which no plugin overrides.
NOT_A_PLUGIN_S = {"decline", "offered", "check", "check_needs", "best_of"}
METHODS = [
    (owner, name)
    for owner, (interfaces, _, _) in SOUND.items()
    for interface in interfaces
    for name, _ in inspect.getmembers(interface, inspect.isfunction)
    if not name.startswith("_") and not hasattr(plugin.Config, name) and name not in NOT_A_PLUGIN_S
]


@pytest.fixture
def run_suite(tmp_path, monkeypatch):
    """Runs every test of the suite for one of the sound classes, until one fails."""
    lines = [{"model": "m", "id": f"q{number}", "said": "yes"} for number in range(5)]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (scratch := tmp_path / "scratch").mkdir()
    fixtures = {"log": log, "folder": tmp_path, "tmp_path": scratch, "monkeypatch": monkeypatch}

    def run(owner):
        _, contract, component = SOUND[owner]
        suite = contract()
        suite.shrink, suite.max_examples = False, 4
        for name in vars(contract):
            if name.startswith("test_"):
                test = getattr(suite, name)
                test(*(fixtures.get(wanted) or component() for wanted in inspect.signature(test).parameters))

    return run


@pytest.mark.parametrize("owner", dict.fromkeys(component for _, _, component in SOUND.values()))
def test_without_a_bug_each_suite_passes(run_suite, owner):
    run_suite(owner)


@pytest.mark.parametrize(("owner", "method"), METHODS)
def test_a_method_that_always_raises_is_caught(run_suite, monkeypatch, owner, method):
    monkeypatch.setattr(owner, method, raising)
    with pytest.raises(Planted):
        run_suite(owner)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(TotalScorer, "note"), (TotalScorer, "metric"), (FirstPolicy, "labels"), (Hits, "heading")],
)
def test_a_property_that_always_raises_is_caught(run_suite, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, property(raising))
    with pytest.raises(Planted):
        run_suite(owner)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (lambda budget: plugin.Learned(budget.affordable[:3], plugin.Vote()), "it spends"),
        (lambda budget: plugin.Learned(budget.affordable[:3], plugin.Vote(), 1, 0), "it spends"),
        (lambda budget: plugin.Learned(range(len(budget.costs)), plugin.Vote()), "budget.allows"),
        (lambda budget: plugin.Learned([budget.costs[:, 0].argmin()], plugin.Vote(), 1), "other figures"),
        (lambda budget: None, "it makes no choice"),
    ],
)
def test_a_learner_that_overspends_or_misreports_is_caught(run_suite, monkeypatch, choice, message):
    monkeypatch.setattr(CheapestFit, "policy", staticmethod(choice))
    with pytest.raises(AssertionError, match=message):
        run_suite(CheapestFit)


UNSEEDED_DRAWS = {
    "default_rng": lambda: np.random.default_rng().random(),
    "Random": lambda: random.Random().random(),
    "numpy's own": np.random.random,
    "Python's own": random.random,
}


@pytest.mark.parametrize("draw", UNSEEDED_DRAWS)
@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Plain, "run"),
        (CheapestFit, "policy"),
        (Small, "table"),
        (Total, "bind"),
        (TotalScorer, "guesses_with"),
        (FirstPolicy, "step"),
        (Hits, "gains"),
        (Length, "fit"),
        (NotFirst, "bind"),
        (Lines, "read"),
        (YesClient, "key"),
        (Seeded, "build"),
    ],
)
def test_a_draw_without_a_seed_is_caught_even_if_it_changes_nothing_here(
    run_suite, monkeypatch, owner, method, draw
):
    sound = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: (UNSEEDED_DRAWS[draw](), sound(*arguments))[1])
    with pytest.raises(AssertionError, match="without a seed"):
        run_suite(owner)


def test_a_selector_that_shuffles_its_batches_with_a_generator_of_its_own_is_caught(run_suite, monkeypatch):
    rng = np.random.default_rng()

    def run(_, search):
        search.consider_each([], rng.permutation(search.budget.affordable))
        return plugin.Stop("done")

    monkeypatch.setattr(Plain, "run", run)
    with pytest.raises(AssertionError, match="without a seed"):
        run_suite(Plain)


def test_a_proof_that_skips_ensembles_is_caught(run_suite, monkeypatch):
    monkeypatch.setattr(TotalScorer, "score_all", lambda *_: iter([np.inf]))
    with pytest.raises(AssertionError, match="an optimum that is none"):
        run_suite(TotalScorer)


@pytest.mark.parametrize(
    "is_sure",
    [
        lambda answer: (answer.confidence or 1) > 0.05,
        lambda answer: max((answer.probabilities or {"any": 1}).values()) > 0.5,
    ],
    ids=["confidence", "probabilities"],
)
def test_a_policy_that_reads_details_must_declare_it(monkeypatch, is_sure):
    def step(policy, answers):
        first, second, _ = policy.panel.order
        if second in answers or (answers and is_sure(answers[first])):
            return plugin.Verdict(answers.get(second, answers[first]).label)
        return plugin.Ask([second if answers else first])

    monkeypatch.setattr(FirstPolicy, "step", step)
    check = testing.RuleContract().test_it_reads_no_details_that_it_does_not_declare
    with pytest.raises(AssertionError, match="set `reads_details`"):
        check(First())
    monkeypatch.setattr(FirstPolicy, "reads_details", True)
    check(First())


def test_a_batch_that_reads_undeclared_confidences_is_caught(run_suite, monkeypatch):
    def run(policy, batch):
        answers = batch.ask(policy.panel.order[0], np.arange(batch.examples))
        is_unsure = False if answers.confidence is None else answers.confidence < 0.5
        return plugin.Verdicts(np.where(is_unsure, -1, answers.values))

    monkeypatch.setattr(FirstPolicy, "run", run)
    with pytest.raises(AssertionError, match="is given confidences"):
        run_suite(FirstPolicy)


def test_a_metric_that_reads_undeclared_probabilities_is_caught(run_suite, monkeypatch):
    monkeypatch.setattr(Hits, "value", lambda _, outcomes: outcomes.mean(outcomes.probabilities[:, 0]))
    with pytest.raises(TypeError, match="NoneType"):
        run_suite(Hits)


def test_no_bound_is_asked_for_beyond_the_size_that_a_provider_has_tables_for():
    members = {"name": list("abcd"), "accuracy": [0.9, 0.8, 0.8, 0.7]}
    result = votesack.select(members, objective={"kind": "multiclass", "provider": Small()})
    assert (result.stop_reason, result.error_bound) == ("size-limit", 0)
