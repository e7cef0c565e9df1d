"""Logs that the real tools wrote (see fixtures/replays/make_logs.py), replayed through a saved ensemble."""

import re
from pathlib import Path

import numpy as np
import pytest

import votesack
from logs import accuracies, per_token
from votesack.io.logs.files import DiskFile

LOGS = Path(__file__).parent.parent / "fixtures/replays"
TOOLS = ["lm-eval-0.4.2", "lm-eval-0.4.13", "inspect-0.3.60", "inspect-0.3.298"]
MEMBERS = {"mock/small": 1, "mock/medium": 2, "mock/large": 4}


def lm_eval_replies(tool, task, model):
    """By example: what the member returns, made from the raw log as the notes say; the truth; the score."""
    (path,) = (path for path in (LOGS / tool).rglob(f"*{task}*") if model in str(path.relative_to(LOGS)))
    for record in list(DiskFile(path).records())[-60:]:
        doc, raw = record["doc"], [response[0] for response in record["resps"]]
        if task == "choices":
            answer = votesack.choice_answer(doc["choices"], [float(likelihood) for likelihood, _ in raw])
            yield answer, "ABC"[doc["gold"]], record["acc"]
        elif task == "short":
            yield extracted(raw[0]), doc["sum"], record["exact_match"]
        else:
            yield raw[0], None, record["credit"]


def inspect_replies(tool, task, model):
    for sample in DiskFile(LOGS / tool / f"{task}-{model}.json.gz").document()["samples"]:
        (score,) = sample["scores"].values()
        value, reply = (
            {"C": 1, "P": 0.5, "I": 0}[score["value"]],
            sample["output"]["choices"][0]["message"]["content"],
        )
        if task == "choices":
            # Each member saw the choices in an order of its own, which only its call shows.
            (call,) = (event for event in sample["events"] if event["event"] == "model")
            prompt = (call["input"] or sample["events_data"]["messages"])[0]["content"]
            prompt = sample["attachments"].get(prompt.removeprefix("attachment://"), prompt)
            letter = call["output"]["choices"][0]["message"]["content"].removeprefix("ANSWER: ")
            answer = votesack.choice_answer(re.findall(r"(?m)^[A-D]\) (.+)$", prompt), letter, labels="texts")
            yield answer.label, sample["choices"]["ABC".index(sample["target"])], value
        else:
            yield (extracted(reply), sample["target"], value) if task == "short" else (reply, None, value)


def extracted(reply):
    return found[1] if (found := re.search(r"ANSWER: (\d+)", reply)) else None


def collected(tool, task, **options):
    return votesack.collect(LOGS / tool, reader={"kind": tool.rpartition("-")[0], "task": task}, **options)


@pytest.mark.parametrize(
    "options", [{"budget": 7}, {"mean_budget": 3, "inputs": ["prompt"]}], ids=["vote", "route"]
)
@pytest.mark.parametrize("task", ["choices", "short", "graded"])
@pytest.mark.parametrize("tool", TOOLS)
def test_the_raw_answers_are_served_as_the_pool_is_evaluated(tool, task, options, tmp_path):
    pool = collected(tool, task, costs=MEMBERS, out=tmp_path)
    read = lm_eval_replies if tool.startswith("lm-eval") else inspect_replies
    logged = {name: list(read(tool, task, name.removeprefix("mock/"))) for name in MEMBERS}
    assert {name: np.mean([score for *_, score in own]) for name, own in logged.items()} == accuracies(pool)
    assert (pool.scores is not None) == (task == "graded")

    votes = tmp_path / "votes.csv"
    votesack.select(tmp_path / "members.csv", votes=votes, estimate=False, **options).ensemble.save(
        tmp_path / "e.json"
    )
    ensemble, served, decisions = votesack.load(tmp_path / "e.json"), [], []
    for row in range(60):
        prompt = f"{'Explain: ' * (task == 'graded')}What is {row} plus {3 * row + 7}?"
        inputs = {"prompt": prompt} if ensemble.inputs else None
        decision = ensemble.decide(lambda name, row=row: logged[name][row][0], inputs=inputs, trace=True)
        _, truth, score = logged[decision.member or "mock/small"][row]
        served.append(score if task == "graded" else decision.label == truth)
        decisions.append(decision.label)
        assert not decision.problems
    assert np.mean(served) == pytest.approx(ensemble.evaluate(pool).value)
    assert np.mean(served) == pytest.approx(ensemble.evaluate(votes).value)
    assert decisions == list(ensemble.predict(votes))
    assert len(ensemble.members) > 1 or task == "graded" or "inputs" in options


@pytest.mark.parametrize("tool", TOOLS[:2])
@pytest.mark.parametrize(
    ("options", "figure"),
    [
        ({"task": "choices", "metric": "acc_norm"}, "acc_norm,none"),
        ({"task": "short"}, "exact_match,number"),
        ({"task": "short", "filter": "one-digit"}, "exact_match,one-digit"),
        ({"task": "graded"}, "credit,none"),
    ],
)
def test_the_figure_is_that_of_lm_evals_results(tool, options, figure):
    pool = votesack.collect(LOGS / tool, reader={"kind": "lm-eval", **options})
    (results,) = (
        path for path in (LOGS / tool).rglob("results*") if path.parent.name in (tool, "mock__large")
    )
    assert pool.accuracy[0] == pytest.approx(DiskFile(results).document()["results"][options["task"]][figure])
    assert (pool.votes is None) == (options["task"] == "graded")


@pytest.mark.parametrize("tool", TOOLS[2:])
def test_a_model_that_grades_itself_pays_only_for_its_answers(tool):
    sample = DiskFile(LOGS / tool / "graded-small.json.gz").document()["samples"][0]
    assert sample["model_usage"]["mock/small"]["total_tokens"] == 365
    assert collected(tool, "graded", costs=per_token(*MEMBERS)).cost.tolist() == [45] * 3


@pytest.mark.parametrize("tool", TOOLS)
def test_joined_tasks_are_scored_on_whole_replies_and_can_be_routed(tool, tmp_path):
    pool = votesack.collect(LOGS / tool, MEMBERS, out=tmp_path)
    assert "Joined 3 different tasks" in " ".join(pool.notes)
    ensemble = votesack.select(pool, mean_budget=3, inputs=["task"], estimate=False).ensemble
    parts = ensemble.evaluate(pool, by="task").parts
    assert {task: part.examples for task, part in parts.items()} == {"choices": 60, "graded": 60, "short": 60}
    assert ensemble.predict(tmp_path / "votes.csv")[-2].startswith(("Let me add.", "I cannot"))
