"""OpenAI's batch files, Label Studio's exports, and the other layouts of lm-eval, Inspect and promptfoo."""

import json

import pytest

import votesack
from logs import (
    DATE,
    accuracies,
    answers,
    generated,
    inspect_log,
    json_lines,
    per_token,
    picked,
    promptfoo_log,
    promptfoo_result,
    refused,
    said,
    sample,
    truths,
    write,
)
from votesack import testing
from votesack.io.logs.files import DiskFile

TRUTHS = "custom_id,truth\nq1,yes\nq2,no\n"


def batch_line(key, body, status=200):
    return {
        "id": "batch_req",
        "custom_id": key,
        "response": {"status_code": status, "body": body},
        "error": None,
    }


def chat(content, model="m", **more):
    return {"model": model, "choices": [{"message": {"content": content, **more}}]}


def annotation(author, *choices, **more):
    return {"completed_by": author, "result": [{"from_name": "mood", "value": {"choices": choices}}], **more}


BATCH = json_lines([batch_line("q2", chat("no")), batch_line("q1", chat("no"))])
TASKS = [
    {
        "id": 1,
        "data": {"text": "Good."},
        "annotations": [
            annotation(1, "Neg", id=1),
            annotation(1, "Pos", id=4),
            annotation({"id": 2, "email": "two"}, "Neg"),
            annotation(3, "Pos", ground_truth=True),
            annotation(4, "Neg", was_cancelled=True),
        ],
        "predictions": [annotation(None, "Pos", model_version="v1", score=0.9)],
    },
    {"id": 2, "data": {"text": "Hm.", "truth": "Neg | Pos"}, "annotations": [annotation(1, "Pos", "Neg")]},
]


class TestTheseReaders(testing.ReaderContract):
    @pytest.fixture(params=["openai-batch", "label-studio"])
    def reader(self, request):
        return votesack.plugin.Reader.of(request.param)

    @pytest.fixture
    def log(self, reader, tmp_path_factory):
        folder = write(tmp_path_factory.mktemp("log"), out_jsonl=BATCH, export_json=json.dumps(TASKS))
        return folder / ("out.jsonl" if reader.kind == "openai-batch" else "export.json")


def test_a_batch_is_joined_with_its_requests_and_the_truths(tmp_path):
    requests = [
        {
            "custom_id": key,
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": key}]},
        }
        for key in ("q1", "q2")
    ]
    responses = {
        "model": "r",
        "output": [{"type": "reasoning"}, {"type": "message", "content": [{"text": "yes"}]}],
    }
    write(tmp_path, truth_csv=TRUTHS, input_jsonl=json_lines(requests), a_jsonl=BATCH)
    write(tmp_path, b_jsonl=json_lines([batch_line("q2", {"error": {}}, 500), batch_line("q1", responses)]))
    pool = votesack.read_pool(votesack.collect(tmp_path), inputs=["prompt"])
    assert (answers(pool, "m"), answers(pool, "r"), truths(pool)) == (
        ["no", "no"],
        [None, "yes"],
        ["no", "yes"],
    )
    assert pool.inputs.columns["prompt"].tolist() == ["q2", "q1"]
    assert said(pool, "'r' failed on 1 examples")


def test_batches_of_one_model_are_members_only_where_they_overlap(tmp_path):
    failed = {"custom_id": "q2", "response": None, "error": {"code": "expired"}}
    write(tmp_path, truth_csv=TRUTHS, a_jsonl=json_lines([batch_line("q1", chat("yes"))]))
    write(tmp_path, errors_jsonl=json_lines([failed]))
    assert accuracies(votesack.collect(tmp_path)) == {"m": 0.5}
    assert accuracies(votesack.collect(tmp_path, names={tmp_path / "errors.jsonl": "m"})) == {"m": 0.5}
    write(tmp_path, retry_jsonl=json_lines([batch_line("q2", chat("no"))]))
    assert accuracies(votesack.collect(tmp_path)) == {"m": 1}
    write(tmp_path / "two", truth_csv=TRUTHS, cold_jsonl=BATCH, hot_jsonl=BATCH)
    assert votesack.collect(tmp_path / "two").names == ("m (file=cold)", "m (file=hot)")


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 100, "completion_tokens": 30, "prompt_tokens_details": {"cached_tokens": 40}},
        {"prompt_tokens": 100, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 40}},
        {"input_tokens": 100, "output_tokens": 30, "input_tokens_details": {"cached_tokens": 40}},
    ],
)
def test_a_batchs_tokens(usage, tmp_path):
    write(
        tmp_path, a_jsonl=json_lines([batch_line("q1", chat("x") | {"usage": usage | {"total_tokens": 130}})])
    )
    prices = per_token("m", output_per_token=10, cached_input_per_token=0.5)
    assert votesack.collect(tmp_path, prices).cost.tolist() == [380]


def test_a_call_of_a_tool_is_no_label(tmp_path):
    line = batch_line("q1", chat(None, tool_calls=[{"function": {"name": "f"}}]))
    with refused("line 1 is a list or an object"):
        votesack.collect(write(tmp_path, a_jsonl=json_lines([line]), truth_csv=TRUTHS))


def test_label_studios_json_is_a_crowd_with_its_models_and_truths(tmp_path):
    pool = votesack.collect(write(tmp_path, export_json=json.dumps(TASKS)), out=tmp_path / "pool")
    assert (pool.names, pool.examples) == (("1", "two", "v1"), 2)
    assert said(pool, 'select with `missing="unasked"`')
    table = votesack.read_pool(tmp_path / "pool/members.csv", tmp_path / "pool/votes.csv")
    assert truths(table) == answers(table, "1") == ["Pos", "Neg | Pos"]
    assert (answers(table, "two"), table.answers(2).confidence[0]) == (["Neg", None], 0.9)


@pytest.mark.parametrize(
    "files",
    [
        {
            "e_csv": "id,annotator,annotation_id,text,mood\n1,a,1,Hi,Pos\n"
            '1,b,2,Hi,"{""choices"": [""Neg""]}"\n2,,,Ho,\n'
        },
        {"e_tsv": "Export\n\nID\tAnnotator\tAnnotation ID\tMood\n1\ta\t1\tPos\n1\tb\t2\tNeg\n"},
        {
            "e_json": json.dumps(
                [
                    {"id": 1, "annotator": who, "annotation_id": 1, "mood": own}
                    for who, own in [("a", "Pos"), ("b", "Neg")]
                ]
            )
        },
    ],
)
def test_label_studios_flat_exports_show_the_label_by_its_varying(files, tmp_path):
    assert accuracies(votesack.collect(write(tmp_path, truth_csv="id,truth\n1,Pos\n", **files))) == {
        "a": 1,
        "b": 0,
    }


def test_label_studios_label_is_asked_for_where_it_does_not_show(tmp_path):
    write(tmp_path, e_csv="id,annotator,annotation_id,text,Mood,gold\n1,a,1,Hi,Pos,Pos\n")
    with refused("any of 'text', 'mood', 'gold' could be the label"):
        votesack.collect(tmp_path)
    reader = {"kind": "label-studio", "field": "Mood", "truth": "gold"}
    assert accuracies(votesack.collect(tmp_path, reader=reader)) == {"a": 1}


def test_label_studios_spans_are_refused(tmp_path):
    span = {"start": 0, "end": 2, "text": "Hi", "labels": ["X"]}
    task = {
        "id": 1,
        "data": {},
        "annotations": [{"completed_by": 1, "result": [{"from_name": "n", "value": span}]}],
    }
    with refused("spans and regions"):
        votesack.collect(write(tmp_path, e_json=json.dumps([task])))


def test_lm_evals_lines_under_the_name_json_and_without_filters(tmp_path):
    records = [{"doc_id": 0, "doc": {}, **generated("x", own, int(own == "x"))} for own in "xy"]
    (tmp_path / f"samples_t_{DATE}.json").write_text(json_lines(records))
    pool = votesack.collect(tmp_path)
    assert pool.accuracy.tolist() == [1]
    assert said(pool, "Took the filter 'none' of 'none', 'none-2'")


def test_inspects_first_format(tmp_path):
    output = {"choices": [{"message": {"content": [{"type": "text", "text": "An essay"}]}}]}
    record = {"id": 1, "epoch": 1, "input": "q", "target": "t", "output": output, "score": {"value": "C"}}
    log = {"version": 1, "status": "success", "eval": {"model": "m", "task": "t"}, "samples": [record]}
    assert votesack.collect(write(tmp_path, log_json=json.dumps(log))).scores.values.tolist() == [[1]]


def test_promptfoos_lines_and_its_unnumbered_results(tmp_path):
    results = [
        promptfoo_result(0, own, own == "x", [{"type": "equals", "value": "x"}], provider=own) for own in "xy"
    ]
    early = [{key: own[key] for key in own if not key.endswith("Idx")} for own in results]
    write(tmp_path, new_jsonl=json_lines(results), old_json=json.dumps({"version": 2, "results": early}))
    for name in ("new.jsonl", "old.json"):
        assert accuracies(votesack.collect(tmp_path / name)) == {"x": 1, "y": 0}


def test_half_a_surrogate_pair_in_a_log_is_spelt_out(tmp_path):
    write(
        tmp_path, a_jsonl=json_lines([{"doc_id": 0, "doc": {"q": "\ud83d"}, **generated("x", "\ud83d", 0)}])
    )
    assert answers(votesack.collect(tmp_path, out=tmp_path / "pool"), "a") == [r"\ud83d"]


def test_lm_evals_choices_keep_their_order_when_keys_were_sorted(tmp_path):
    record = {"doc_id": 0, **picked("2", "abcdefghijkl", [-1, -1, 0, *[-1] * 9], acc=1)}
    write(tmp_path, a_jsonl=json.dumps(record, sort_keys=True))
    assert answers(votesack.collect(tmp_path), "a") == ["c"]


def test_label_studios_label_is_not_a_text_that_was_edited(tmp_path):
    rows = "1,a,1,Hi,Pos\n1,b,2,Hi!,Neg\n2,a,3,Ho,Pos\n2,b,4,Ho,Pos\n"
    write(tmp_path, e_csv=f"id,annotator,annotation_id,text,mood\n{rows}")
    assert answers(votesack.collect(tmp_path), "b") == ["Neg", "Pos"]


def test_label_studios_projects_with_the_same_ids_are_not_joined(tmp_path):
    other = [{"id": 1, "data": {"text": "Another."}, "annotations": [annotation(9, "Pos")]}]
    with refused("stands for a different question"):
        votesack.collect(write(tmp_path, a_json=json.dumps(TASKS), b_json=json.dumps(other)))


def test_a_crowd_is_not_marked_wrong_where_it_was_not_asked(tmp_path):
    pool = votesack.collect(write(tmp_path, export_json=json.dumps(TASKS)), scores=True)
    assert accuracies(pool) == {"1": 1, "two": 0, "v1": 1}


def entries_in(path, kind):
    return list(votesack.plugin.Reader.of(kind).read(DiskFile(path)))


def test_an_entry_has_the_tokens_and_seconds_of_a_members_calls_but_not_its_graders(tmp_path):
    usage = {"input_tokens": 10, "output_tokens": 2, "input_tokens_cache_read": 4, "total_tokens": 12}
    call = {"event": "model", "model": "m", "output": {"usage": usage, "time": 1.5}}
    untimed = call | {"output": {"usage": usage}}
    runs = [[call, call, call | {"role": "grader"}], [call, untimed]]
    inspect_log(tmp_path / "m", [sample("x", "x", "C", events=events) for events in runs])
    entries = entries_in(tmp_path / "m.json", "inspect")
    assert [entry.seconds for entry in entries] == [3, None]
    assert (entries[0].tokens.read, entries[0].tokens.written, entries[0].tokens.cached) == (20, 4, 8)


def test_promptfoos_latency_is_kept_unless_the_reply_came_from_its_cache(tmp_path):
    results = [
        promptfoo_result(test, "x", True, [], latencyMs=250, response={"output": "x", "cached": cached})
        for test, cached in enumerate([False, True])
    ]
    log = promptfoo_log(tmp_path / "r.json", results)
    assert [entry.seconds for entry in entries_in(log, "promptfoo")] == [0.25, None]


@pytest.mark.parametrize(
    ("kind", "table", "seconds"),
    [
        ("table", "id,answer,seconds\n1,x,0.5\n2,x,\n", [0.5, None]),
        ("table", "id,answer,seconds\n1,x,slow\n", [None]),
        ("label-studio", "id,annotator,annotation_id,label,lead_time\n1,a,1,x,7.5\n1,b,2,y,\n", [7.5, None]),
    ],
)
def test_a_tables_seconds_are_kept_where_they_are_numbers(kind, table, seconds, tmp_path):
    assert [entry.seconds for entry in entries_in(write(tmp_path, a_csv=table) / "a.csv", kind)] == seconds


def test_a_pair_of_tokens_takes_its_cached_ones_from_beside_it(tmp_path):
    class Counts(votesack.plugin.Reader):
        kind: str = "counts"

        def claims(self, file):
            return True

        def read(self, file):
            answer = votesack.Answer("x")
            yield votesack.plugin.Entry("pair", "1", answer, "x", tokens=(10, 2), cached_tokens=4)
            yield votesack.plugin.Entry("whole", "1", answer, "x", tokens=votesack.plugin.Tokens(10, 2, 4))

    prices = per_token("pair", "whole", cached_input_per_token=0.5)
    assert votesack.collect(write(tmp_path, a_txt=""), prices, reader=Counts()).cost.tolist() == [10, 10]
