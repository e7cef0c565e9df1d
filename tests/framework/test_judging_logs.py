"""Whether logs give votes or scores. Either way no answer changes, and each figure is the tool's own."""

import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from logs import (
    accuracies,
    answers,
    generated,
    inspect_log,
    json_lines,
    lm_eval_log,
    picked,
    promptfoo_log,
    promptfoo_result,
    refused,
    said,
    sample,
    truths,
    write,
)

TEXTS = st.sampled_from(["x", "X", "x.", "y", "0", "1", "an essay", ""])


def written(folder):
    with (folder / "votes.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    return {title: [row[title] for row in rows] for title in rows[0]}


@given(
    st.lists(st.tuples(TEXTS, st.lists(st.tuples(TEXTS, st.booleans()), min_size=2, max_size=2)), min_size=1)
)
def test_whatever_the_verdicts_no_answer_changes_and_each_is_judged_as_logged(examples):
    examples = [*examples, ("z", [("z", True), ("w", False)])]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for member, name in enumerate("ab"):
            inspect_log(folder / name, [sample(target, *own[member]) for target, own in examples])
        pool = votesack.collect(folder, out=folder / "pool")
        columns = written(folder / "pool")
    for member, name in enumerate("ab"):
        replies, verdicts = zip(*(own[member] for _, own in examples), strict=True)
        assert tuple(columns[name]) == replies
        hits = pool.scores.values[member] if pool.scores else pool.votes.codes[member] == pool.votes.truth
        assert tuple(hits) == verdicts


@pytest.mark.parametrize(
    ("target", "right", "truth"),
    [
        ("Paris", "paris", "paris"),
        ("2 + 998\n#### 1,000", "1000", "1000"),
        ("['NYC', 'New York']", "New York", "New York"),
        ("['x', 'y']", "['x', 'y']", "['x', 'y']"),
    ],
)
def test_the_truth_takes_the_form_that_was_accepted(target, right, truth, tmp_path):
    lm_eval_log(tmp_path / "a", [generated(target, right, 1), generated("b", "c", 0)])
    lm_eval_log(tmp_path / "b", [generated(target, "no", 0), generated("b", "b", 1)])
    pool = votesack.collect(tmp_path)
    assert (truths(pool), answers(pool, "a")) == ([truth, "b"], [right, "c"])


def test_an_index_stands_for_the_text_that_its_task_accepts(tmp_path):
    lm_eval_log(tmp_path, [generated("0", "no", 1)] * 2 + [generated("0", "yes", 0)], "boolq")
    lm_eval_log(tmp_path, [generated("0", "0", 1)], "sums")
    pool = votesack.collect(tmp_path)
    assert truths(pool) == ["no", "no", "no", "0"]
    assert said(pool, "'0' is written 'no'")


def test_the_tasks_own_choices_spell_an_index_that_nobody_got_right(tmp_path):
    configs = {"t": {"doc_to_choice": [" no", " yes"]}}
    lm_eval_log(tmp_path, [generated("0", " no", 1), generated("1", " no", 0)], configs=configs)
    assert truths(votesack.collect(tmp_path)) == ["no", "yes"]


def test_a_target_that_nobody_met_is_read_as_its_task_reads_the_others(tmp_path):
    records = [picked("2", "2013", [0, -1, -1, -1], acc=1), picked("1", "2013", [-1, -1, -1, 0], acc=0)]
    lm_eval_log(tmp_path, records)
    assert truths(votesack.collect(tmp_path)) == ["2", "1"]


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (
            generated("18", "18", 1),
            generated("18", "$18", 1),
            "the answer '$18' of 'b' was accepted for '18'",
        ),
        (generated("18", "18", 1), generated("18", " 18", 0), "the answer '18' of 'b' was rejected"),
        (generated("tests", "def f", 1), generated("tests", "def g", 0), "misses 1 of the 2 verdicts"),
        (generated("a b", "a b", 1), generated("a b", "a", 0.5), "the score 0.5"),
        (generated("", "x", 1), generated("", "y", 0), "have no truth"),
        (
            picked("[0, 1]", "xyz", [0, -1, -1], acc=1),
            picked("[0, 1]", "xyz", [-1, 0, -1], acc=1),
            "misses 1",
        ),
        (picked("0", "xy", [0, -1], acc=0.7), picked("0", "xy", [-1, 0], acc=0.2), "the score 0.7"),
    ],
)
def test_a_scored_pool_says_why_it_is_one(first, second, reason, tmp_path):
    lm_eval_log(tmp_path / "a", [first])
    lm_eval_log(tmp_path / "b", [second])
    pool = votesack.collect(tmp_path)
    assert pool.scores.values.ravel().tolist() == [own[own["metrics"][0]] for own in (first, second)]
    assert said(pool, reason)


def test_a_right_choice_that_always_comes_first_is_not_learned(tmp_path):
    likelihoods = np.random.default_rng(0).normal(size=(30, 3))
    choices = [[f"{row}{letter}" for letter in "abc"] for row in range(30)]
    lm_eval_log(
        tmp_path,
        [picked("0", *own, acc=int(own[1].argmax() == 0)) for own in zip(choices, likelihoods, strict=True)],
    )
    lm_eval_log(tmp_path, [picked("1", "xy", [-1, 0], acc=1)], "u")
    pool = votesack.collect(tmp_path)
    assert said(pool, "every truth of 't' is 'A'")
    served = [votesack.choice_answer(*own).confidence for own in zip(choices, likelihoods, strict=True)]
    assert pool.answers(0).confidence[:30].tolist() == served


@pytest.mark.parametrize("choices", [None, ["x", "y", "z"]])
@pytest.mark.parametrize(
    ("scorer", "options"),
    [
        ("match", {"numeric": True, "location": "any"}),
        ("pattern1", {"pattern": r"(\w) or (\w)"}),
        ("own", {}),
    ],
)
def test_an_answer_that_the_scorer_found_by_the_target_is_not_voted_on(scorer, options, choices, tmp_path):
    samples = [sample("A", "A or B", "C", "A", scorer=scorer), sample("C", "A or B", "I", scorer=scorer)]
    described = [{"name": scorer.rstrip("1"), "options": options}]
    inspect_log(tmp_path / "a", [own | {"choices": choices} for own in samples], scorers=described)
    assert votesack.collect(tmp_path, out=tmp_path / "pool").scores
    assert written(tmp_path / "pool")["a"] == ["A or B"] * 2


def test_a_scorer_that_takes_wrong_answers_too_gives_votes(tmp_path):
    samples = [
        sample("7", "It is 7", "C", "7"),
        sample("8", "It is 9", "I", "9"),
        *[sample("8", "8?", "I")] * 10,
    ]
    inspect_log(tmp_path / "a", samples)
    assert answers(votesack.collect(tmp_path), "a") == ["7", "9", *[None] * 10]


def test_inspects_grades_and_several_values(tmp_path):
    inspect_log(
        tmp_path / "a", [sample("t", "essay", value) for value in ("C", "P", "N", "0.25", True, np.nan)]
    )
    assert votesack.collect(tmp_path).accuracy.tolist() == [0.55]
    inspect_log(tmp_path / "a", [sample("t", "essay", {"style": 3, "facts": 8})])
    assert votesack.collect(tmp_path, reader={"kind": "inspect", "metric": "facts"}).accuracy.tolist() == [8]
    inspect_log(tmp_path / "a", [sample("t", "essay", "good")])
    with refused("sample 0: the score 'good' is no number"):
        votesack.collect(tmp_path)
    inspect_log(tmp_path / "a", [sample("t", "essay", value) for value in ("C", {"style": 3}, "I")])
    with refused("there is no metric 'style'"):
        votesack.collect(tmp_path)


def test_inspects_failed_sample_may_hold_anything_and_a_damaged_one_is_named(tmp_path):
    failed = {"target": "t", "error": {"message": "x"}, "output": {"choices": [{"message": "boom"}]}}
    inspect_log(tmp_path / "a", [sample("t", "essay", "C"), failed, sample("t", "essay", "I")])
    assert list(votesack.collect(tmp_path).names) == ["a"]
    log = tmp_path / "a.json"
    log.write_text(log.read_text().removesuffix("]}") + ", null]}")
    with refused("sample 4"):
        votesack.collect(tmp_path)


@pytest.mark.parametrize(
    "check", [{"type": "llm-rubric", "value": "Is kind."}, {"type": "equals", "value": "file://x.py"}]
)
def test_promptfoos_verdicts_stand_where_some_tests_name_no_answer(check, tmp_path):
    results = [
        promptfoo_result(0, "4", True, [{"type": "equals", "value": "4"}], score=1),
        promptfoo_result(1, "Hello", True, [check], score=0.8),
        promptfoo_result(1, "Hello", False, [{"type": "is-json"}], score=0.3) | {"testIdx": 2},
    ]
    log = promptfoo_log(tmp_path / "r.json", results)
    assert votesack.collect(log).scores.values.tolist() == [[1, 1, 0]]
    assert votesack.collect(log, reader={"kind": "promptfoo", "metric": "score"}).accuracy == pytest.approx(
        0.7
    )


def test_the_option_asks_for_either_kind(cli, tmp_path):
    lm_eval_log(tmp_path / "logs/a", [generated("18", "18", 1, reply="So 18"), generated("5", "6", 0)])
    assert "accuracy" in cli("collect", tmp_path / "logs", "--out", tmp_path).out
    assert (
        "must return its whole reply" in cli("collect", tmp_path / "logs", "--out", tmp_path, "--scores").out
    )
    assert written(tmp_path)["a"] == ["So 18", "6"]
    lm_eval_log(tmp_path / "logs/b", [generated("18", "$18", 1), generated("5", "5", 1)])
    assert "--no-scores votes all the same" in cli("collect", tmp_path / "logs", "--out", tmp_path).out
    shown = cli("collect", tmp_path / "logs", "--out", tmp_path, "--no-scores").out
    assert "'b' scores 100.00% on the 2 answers in its log, and 50.00% here" in shown
    assert (written(tmp_path)["truth"], written(tmp_path)["b"]) == (["18", "5"], ["$18", "5"])


def test_scores_can_be_asked_of_answers_that_have_only_truths(tmp_path):
    write(tmp_path, a_csv="id,answer,truth\n1,x,x\n2,x,y\n")
    assert votesack.collect(tmp_path, scores=True).scores.values.tolist() == [[1, 0]]
    with refused("'a' have no scores, nor truths"):
        votesack.collect(write(tmp_path, a_csv="id,answer\n1,x\n"), scores=True)


@pytest.mark.parametrize(
    ("table", "means"),
    [
        ("id,model,answer,score\n1,a,p,3\n1,b,q,9\n", [3, 9]),
        ("id,model,Score\n1,a,PASS\n1,b,fail\n", [1, 0]),
        ("id,model,answer,correct\n1,a,p,False\n1,b,q,True\n", [0, 1]),
        ("id,a,a_score,b_score\n1,p,2,5\n", [2, 5]),
        ("id,model,answer,truth,score\n1,a,x y,x y,1\n1,b,x,x y,0.5\n", [1, 0.5]),
        ("id,model,answer,truth,score\n1,a,p,reference,0.7\n1,b,q,reference,0.2\n", [0.7, 0.2]),
    ],
)
def test_a_tables_scores_are_kept(table, means, tmp_path):
    assert votesack.collect(write(tmp_path, t_csv=table)).scores.means(None).tolist() == means


def test_a_classifiers_score_is_not_taken_for_credit(tmp_path):
    write(tmp_path, a_csv="id,label,score\n1,x,0.9\n2,x,1\n3,y,0.6\n", truth_csv="id,truth\n1,x\n2,y\n3,y\n")
    pool = votesack.collect(tmp_path)
    assert accuracies(pool) == {"a": 2 / 3}
    assert said(pool, "Ignored the scores of 'a'")
    assert votesack.collect(tmp_path, scores=True).accuracy == pytest.approx(2.5 / 3)


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "truth": "x", "answer": {"label": "x"}},
        {"id": 1, "truth": "x", "answer": ["x", "y"]},
        {"id": 1, "truth": ["x", "y"], "answer": "x"},
        {"id": {"n": 1}, "truth": "x", "answer": "x"},
    ],
)
def test_an_object_is_no_label(record, tmp_path):
    with refused("row 1.* is a list or an object"):
        votesack.collect(write(tmp_path, a_jsonl=json_lines([record])))


@pytest.mark.parametrize("keys", [("answer", "score"), ("a", "a_score")])
def test_an_object_with_a_score_is_kept_whole(keys, tmp_path):
    record = {"id": 1, keys[0]: {"call": "x" * 100}, keys[1]: 1}
    assert votesack.collect(write(tmp_path, a_jsonl=json_lines([record])), out=tmp_path / "pool").scores
    assert written(tmp_path / "pool")["a"] == [f'{{"call": "{"x" * 100}"}}']


@pytest.mark.parametrize(
    ("record", "results"),
    [
        (generated("a", "b", ["a", "b"], metric="bleu"), {}),
        (picked("[0, 1]", "xy", [0, -1], exact_match=0), {}),
        (generated("a", "b", 3.5, metric="errors"), {"higher_is_better": {"t": {"errors": False}}}),
    ],
)
def test_a_metric_that_is_no_merit_of_one_answer_is_refused(record, results, tmp_path):
    lm_eval_log(tmp_path, [record], **results)
    with refused("is no score for one logged answer"):
        votesack.collect(tmp_path)


@pytest.mark.parametrize("metric", ["acc", "acc_norm", "acc_bytes", "acc_mutual_info"])
def test_choices_are_weighed_as_each_metric_does(metric, tmp_path):
    choices, likelihoods = ["a", "bbbb", "ééé", "d"], [-1.0, -2.0, -2.4, -3.0, -1.0, -2.0, -2.0, -9.0]
    best = ["acc", "acc_norm", "acc_bytes", "acc_mutual_info"].index(metric)
    verdicts = {"acc_mutual_info": 0, metric: 1}
    lm_eval_log(tmp_path, [picked(str(best), choices * 2, likelihoods, **verdicts)])
    pool = votesack.collect(tmp_path, reader={"kind": "lm-eval", "metric": metric})
    (call,) = pool.texts("returns")
    scope = {
        "votesack": votesack,
        "choices": choices,
        "log_likelihoods": likelihoods[: 8 if best == 3 else 4],
    }
    served, recorded = eval(call, scope), pool.answers(0)
    assert [served.label] == answers(pool, tmp_path.name) == [choices[best]]
    assert list(served.probabilities.values()) == recorded.probabilities[0].tolist()


def test_contexts_that_share_one_ending_have_their_truth_from_the_verdict(tmp_path):
    lm_eval_log(tmp_path, [picked("won.", ["won."] * 2, [0, -1], acc=verdict) for verdict in (1, 0)])
    assert truths(votesack.collect(tmp_path)) == ["A", "B"]


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((["x", "y"], [-1.0]), {}, "should have 2 log likelihoods, not 1"),
        ((["x", "y"], ["high", "low"]), {}, "should be log likelihoods or letters"),
        (("xy", "A"), {}, "choices: should be a list"),
        ((["x"], "A"), {"metric": "accnorm"}, "did you mean 'acc_norm'"),
    ],
)
def test_the_conversion_refuses_what_it_cannot_use(arguments, options, words):
    with refused(words):
        votesack.choice_answer(*arguments, **options)


@pytest.mark.parametrize(("reply", "label"), [("b", "y"), ("C, A", "x | z"), ("D", None), ("No idea", None)])
def test_letters_become_texts(reply, label):
    assert votesack.choice_answer(["z", "y", "x"], reply, labels="texts").label == label


@pytest.mark.parametrize(
    ("columns", "a", "b", "is_scored"),
    [
        ("label,score", ["x,0.9", "y,0.6", "x,0.7", "y,0.8"], ["x,0.99", "x,0.99", "x,0.9", "y,0.9"], False),
        ("label,score", ["x,1", "y,0.5", "x,0", "y,1"], ["x,1", "x,0", "x,0", "y,1"], True),
        ("truth,label,score", ["x,x,1", "y,x,0.6"], ["x,x,1", "y,x,0.8"], False),
        ("truth,label,score", ["x,x,1", "y,x,0.6"], ["x,x,1", "y,x,0.6"], True),
        (
            "truth,label,score",
            [f"r{n},a{n},5" for n in range(9)],
            ["r0,r0,4", *(f"r{n},b{n},2" for n in range(1, 9))],
            True,
        ),
    ],
)
def test_credit_is_told_from_confidence(columns, a, b, is_scored, tmp_path):
    for name, rows in (("a", a), ("b", b)):
        (tmp_path / f"{name}.csv").write_text(
            "\n".join([f"id,{columns}", *(f"{n},{row}" for n, row in enumerate(rows))])
        )
    assert (votesack.collect(tmp_path).scores is not None) == is_scored


def test_one_members_confidences_leave_anothers_verdicts_alone(tmp_path):
    write(tmp_path, a_csv="id,truth,answer,correct\n1,x,It is x,1\n2,y,y,1\n")
    write(tmp_path, b_csv="id,truth,answer,score\n1,x,x,0.7\n2,y,x,0.9\n")
    assert accuracies(votesack.collect(tmp_path)) == {"a": 1, "b": 0.5}


def test_a_member_without_verdicts_loses_nothing_to_a_respelt_truth(tmp_path):
    inspect_log(tmp_path / "a", [sample("Paris", "paris", "C")])
    assert accuracies(votesack.collect(write(tmp_path, b_csv="id,answer\nt/0,Paris\n"))) == {"a": 1, "b": 1}


def test_a_stray_score_does_not_make_a_wide_table_one_members(tmp_path):
    assert votesack.collect(write(tmp_path, w_csv="id,a,b,score\n1,x,x,3\n2,y,y,5\n")).names == ("a", "b")


def test_the_score_of_many_replies_is_not_given_to_the_first(tmp_path):
    lm_eval_log(tmp_path / "a", [generated("5", "5", 1) | {"resps": [["It is 7", "It is 5", "So 5"]]}])
    pool = votesack.collect(tmp_path, scores=True, out=tmp_path / "pool")
    assert written(tmp_path / "pool")["a"] == ["5"]
    assert said(pool, "leaves of its 3 replies")
    assert said(pool, "takes 3 calls")


def test_an_agent_that_ends_on_a_tool_has_answered_and_other_blanks_are_noted(tmp_path):
    output = {
        "choices": [{"message": {"content": "", "tool_calls": [{"id": 1, "function": "f", "arguments": {}}]}}]
    }
    inspect_log(
        tmp_path / "a", [sample("", "", "C", output=output), sample("", "", "C"), sample("", "", "I")]
    )
    assert said(votesack.collect(tmp_path, out=tmp_path / "pool"), "1 answers of 'a' are blank")
    assert written(tmp_path / "pool")["a"][0] == '[{"function": "f", "arguments": {}}]'


@pytest.mark.parametrize("again", [0, 1, 2000])
def test_a_long_log_with_two_lists_of_samples_is_not_read_in_part(tmp_path, again):
    inspect_log(tmp_path / "a", [sample("t", "essay", "CI"[row % 2]) for row in range(2000)])
    log = tmp_path / "a.json"
    assert votesack.collect(log).examples == 2000
    second = json.dumps(json.loads(log.read_text())["samples"][:again])
    log.write_text(f'{log.read_text()[:-1]}, "samples": {second}}}')
    with refused("the key 'samples' appears twice"):
        votesack.collect(log)
