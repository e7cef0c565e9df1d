"""Logs of real tools, and tables, joined into pools. tests/fixtures/logs/make_logs.py makes the logs."""

import csv
import gzip
import json
import multiprocessing
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import votesack
from logs import accuracies, json_lines, refused, said, write
from votesack import testing
from votesack.data import limits
from votesack.io.logs import files
from votesack.io.logs.files import DiskFile
from votesack_plugins.readers import inspect_ai

LOGS = Path(__file__).parent.parent / "fixtures/logs"
MODELS = ("small", "medium", "large")


def edited_lm_eval(folder, task, edit, models=MODELS):
    for model in MODELS:
        (path,) = (LOGS / "lm-eval" / f"mock__{model}").glob(f"samples_{task}_*")
        records = list(DiskFile(path).records())
        for record in records if model in models else ():
            edit(record)
        (folder / model).mkdir()
        (folder / model / path.stem).write_text(json_lines(records))
    return folder


def edited_json(source, folder, edit):
    document = DiskFile(LOGS / source).document()
    edit(document)
    (folder / "log.json").write_text(json.dumps(document))
    return folder / "log.json"


class TestBuiltInReaders(testing.ReaderContract):
    @pytest.fixture(params=["table", "lm-eval", "inspect", "promptfoo"])
    def reader(self, request):
        return votesack.plugin.Reader.of(request.param)

    @pytest.fixture
    def log(self, reader, tmp_path_factory):
        if reader.kind == "table":
            return write(tmp_path_factory.mktemp("log"), a_csv="id,truth,answer\n1,x,x\n2,y,x\n") / "a.csv"
        patterns = {"lm-eval": "*/*/samples_pick_*", "inspect": "*/*.eval", "promptfoo": "*/results.json"}
        return min(LOGS.glob(patterns[reader.kind]))


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"task": "pick"}, "acc,none"),
        ({"task": "pick", "metric": "acc_norm"}, "acc_norm,none"),
        ({"task": "write"}, "exact_match,first"),
        ({"task": "write", "filter": "last"}, "exact_match,last"),
    ],
)
def test_accuracy_is_lm_evals_own(options, score):
    pool = votesack.collect(LOGS / "lm-eval", reader={"kind": "lm-eval", **options})
    totals = [json.loads(path.read_text()) for path in LOGS.glob("lm-eval/*/results_*")]
    assert {run["model_name"]: run["results"][options["task"]][score] for run in totals} == accuracies(pool)
    assert pool.examples == 12
    assert (pool.votes.answers(0).probabilities is not None) == (options["task"] == "pick")


def test_accuracy_is_inspects_own_though_choices_are_shuffled():
    pool = votesack.collect(LOGS / "inspect-choices")
    headers = [next(DiskFile(path).parts("header.json".__eq__)) for path in LOGS.glob("inspect-choices/*")]
    assert {
        header["eval"]["model"]: header["results"]["scores"][0]["metrics"]["accuracy"]["value"]
        for header in headers
    } == accuracies(pool)
    assert pool.votes


def test_accuracy_is_promptfoos_own():
    pool = votesack.collect(LOGS / "promptfoo")
    columns = json.loads((LOGS / "promptfoo/results.json").read_text())["results"]["prompts"]
    assert {own["provider"]: own["metrics"]["testPassCount"] / 12 for own in columns} == accuracies(pool)
    assert pool.cost.tolist() == pytest.approx([0.001, 0.003, 0.009])


@pytest.mark.parametrize("logs", ["lm-eval", "inspect-choices", "inspect-epochs", "promptfoo"])
def test_the_commands_go_from_logs_to_a_saved_ensemble(logs, cli, tmp_path):
    assert "3 members" in cli("collect", LOGS / logs, "--out", tmp_path).out
    members, votes, saved = (tmp_path / name for name in ("members.csv", "votes.csv", "ensemble.json"))
    assert cli("select", members, "--votes", votes, "--max-members", 3, "--out", saved).code == 0
    assert len(votesack.load(saved).predict(votes)) == (24 if logs == "lm-eval" else 12)


@pytest.mark.parametrize("target", ["letter", "text"])
def test_a_target_may_be_a_letter_or_a_text(target, tmp_path):
    edited_lm_eval(tmp_path, "pick", lambda record: record.update(target=record["doc"][target]))
    pool = votesack.collect(tmp_path)
    assert [pool.votes.labels[code] for code in pool.votes.truth] == list("ABC") * 4


def test_a_target_that_looks_like_an_index_may_be_a_text(tmp_path):
    def edit(record):
        for request, text in zip(record["arguments"].values(), "201", strict=True):
            request["arg_1"] = f" {text}"
        record["target"] = "201"[record["doc"]["index"]]

    pool = votesack.collect(edited_lm_eval(tmp_path, "pick", edit))
    assert [pool.votes.labels[code] for code in pool.votes.truth] == list("201") * 4
    assert pool.votes


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"doc": {"question": "Another?"}}, "line 1: the id 'pick/0' stands for a different question"),
        ({"target": "1"}, "line 1: the id 'pick/0' has the truth 'B', but 'A'"),
        ({"arguments": None}, "line 1: it is not as the reader 'lm-eval' expects"),
        ({"filtered_resps": [["-1.5", "False"]]}, "likelihood of a given text"),
    ],
)
def test_lm_eval_logs_are_refused_by_name(change, words, tmp_path):
    with refused(words):
        votesack.collect(edited_lm_eval(tmp_path, "pick", lambda record: record.update(change), ["small"]))


def test_epochs_are_one_row_and_a_failure_is_no_answer():
    pool = votesack.collect(LOGS / "inspect-epochs")
    small = DiskFile(LOGS / "inspect-epochs/small.json.gz").document()
    assert pool.examples == 12
    assert pool.votes.codes[pool.names.index("mockllm/small")].tolist().count(-1) == 1
    assert said(pool, "Dropped 36 repeats")
    assert said(pool, f"scores {small['results']['scores'][0]['metrics']['accuracy']['value']:.2%}")


def test_a_damaged_archive_is_refused(tmp_path):
    (tmp_path / "cut.eval").write_bytes((LOGS / "inspect-choices/small.eval").read_bytes()[:5000])
    with refused(r"cut\.eval: it is not a readable zip"):
        votesack.collect(tmp_path)


def written(logs, out):
    notes = votesack.collect(logs, out=out).notes
    return notes, (out / "members.csv").read_text(), (out / "votes.csv").read_text()


DECOY = [{"a": 1}, {"id": 1, "epoch": 1}]


@pytest.mark.parametrize(
    ("edit", "layout"),
    [
        (dict, {"indent": 2}),
        (dict, {"separators": (",", ":")}),
        (dict, {"sort_keys": True}),
        (lambda log: {"others": DECOY * 50, **log}, {}),
        (lambda log: {"samples": log["samples"], **log}, {}),
        (lambda log: log["samples"][9].update(store={"decoys": DECOY * 50}) or log, {}),
    ],
)
def test_a_json_log_in_sections_is_the_same_as_whole(edit, layout, tmp_path, monkeypatch):
    document = edit(DiskFile(LOGS / "inspect-epochs/small.json.gz").document())
    (path := tmp_path / "log.json").write_text(json.dumps(document, **layout))
    monkeypatch.setattr(files, "_SECTION", 2**30)
    monkeypatch.setattr(inspect_ai, "_SAMPLE_START", "never")
    whole = written(path, tmp_path / "whole")
    monkeypatch.undo()
    monkeypatch.setattr(files, "_SECTION", 500)
    assert written(path, tmp_path / "cut") == whole
    sections = list(DiskFile(path).sections("samples", inspect_ai._SAMPLE_START))
    assert [sample for section in sections for sample in section["samples"]] == document["samples"]
    assert len(sections) > 1 or "others" in document or "sort_keys" in layout


def test_a_fault_late_in_a_json_log_is_reported_at_its_place(tmp_path):
    path = edited_json("inspect-epochs/small.json.gz", tmp_path, lambda log: log["samples"][-2].pop("target"))
    with refused(r"log\.json, sample 11: .* 'target' is missing"):
        votesack.collect(path)
    text = json.dumps(DiskFile(LOGS / "inspect-epochs/small.json.gz").document())
    path.write_text(text[:-1])
    with refused(f"not valid JSON .* at character {len(text)}"):
        votesack.collect(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_an_archive_may_be_packed_in_any_way_and_a_damaged_part_is_refused(method, tmp_path):
    source = DiskFile(LOGS / "inspect-choices/small.eval")
    with zipfile.ZipFile(path := tmp_path / "small.eval", "w", method) as archive:
        for document in source.parts(bool):
            archive.writestr(source.place, json.dumps(document))
        part = archive.getinfo("samples/3_epoch_1.json")
    assert written(path, tmp_path / "ours") == written(source.path, tmp_path / "theirs")
    content = bytearray(path.read_bytes())
    content[part.header_offset + part.compress_size // 2] ^= 1
    path.write_bytes(content)
    with refused("it is not a readable zip"):
        votesack.collect(path)


def test_forks_read_the_same_and_report_the_same(tmp_path, monkeypatch):
    def die_in_a_fork(*_):
        os._exit(1)

    logs = edited_lm_eval(write(tmp_path / "logs", notes_txt="", truth_csv="id,truth\npick/0,A"), "pick", id)
    alone = [written(folder, tmp_path / "out") for folder in (logs, LOGS / "inspect-choices")]
    monkeypatch.setattr(files, "spare_cores", lambda: 1)
    monkeypatch.setattr(files, "_BYTES_WORTH_FORKS", 0)
    assert [written(folder, tmp_path / "out") for folder in (logs, LOGS / "inspect-choices")] == alone
    monkeypatch.setattr(files, "_start_fork", die_in_a_fork)
    assert written(logs, tmp_path / "out") == alone[0]
    monkeypatch.setattr(files, "_start_fork", id)
    faulty = edited_lm_eval(write(tmp_path / "faulty"), "pick", lambda record: record.update(arguments=None))
    with refused("large.* line 1: it is not as the reader 'lm-eval' expects"):
        votesack.collect(faulty)
    assert not multiprocessing.active_children()


def test_promptfoos_repeats_prompts_and_templates(tmp_path):
    def edit(log):
        results = log["results"]["results"]
        for result in results:
            (check,) = result["testCase"]["assert"]
            result["testCase"]["vars"]["sum"], check["value"] = int(check["value"]), "{{ sum }}"
            result["provider"]["label"] = "one"
        results += [{**result, "testIdx": result["testIdx"] + 12} for result in results]

    pool = votesack.collect(edited_json("promptfoo/results.json", tmp_path, edit))
    assert accuracies(pool) == {"one #1": 7 / 12, "one #2": 9 / 12, "one #3": 10 / 12}
    assert pool.examples == 12
    assert pool.votes


def test_promptfoos_zero_is_an_unknown_price(tmp_path):
    def edit(log):
        for result in log["results"]["results"][:12]:
            result["cost"] = 0

    with refused("none for 'mock:small'"):
        votesack.collect(edited_json("promptfoo/results.json", tmp_path, edit))


def test_prices_by_call_and_by_token(tmp_path):
    shutil.copytree(LOGS / "inspect-choices", tmp_path / "logs")
    rows = "mockllm/small,0,,\nmockllm/medium,,1,2\nmockllm/large,,3,15\n"
    write(tmp_path, prices_csv="model,cost,input_per_million,output_per_million\n" + rows)
    pool = votesack.collect(tmp_path, tmp_path / "prices.csv")
    assert pool.cost.tolist() == pytest.approx([195e-6, 50e-6, 0])


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ({"a": 1}, "no price for 'b'"),
        ({"name": ["a", "b"], "cost": [1, None]}, "'b' has no price"),
        ({"a": 1, "b": -1}, "is negative"),
        ({"name": ["a", "b"], "input_per_token": [1, 1]}, "has 'input_per_token'"),
        ({"name": ["a"], "input_per_token": [1], "output_per_token": [1]}, "its log counts none"),
    ],
)
def test_an_unknown_price_is_an_error(costs, words, tmp_path):
    with refused(words):
        votesack.collect(write(tmp_path, wide_csv="id,truth,a,b\n1,x,x,x\n2,y,y,x\n"), costs)


@pytest.mark.parametrize(
    "files",
    [
        {"wide_csv": "id,truth,a,b\n1,x,x,x\n2,y,y,x\n"},
        {"wide_csv": "truth,a,b_p_x,b_p_y\nx,x,0.9,0.1\ny,y,0.6,0.4\n"},
        {"long_csv": "id,task,worker,label,truth\n5,1,a,x,x\n6,2,b,x,y\n7,2,a,y,y\n8,1,b,x,x\n"},
        {"a_csv": "id,label,prediction\n1,x,x\n2,y,y\n3,y,y\n", "b_tsv": "ID\tAnswer\n2\tx\n1.0\tx\n"},
        {
            "a_csv": "id,answer\n1,x\n2,y\n",
            "b_csv": "id,answer\n2,x\n1,x\n",
            "truth_csv": "id,label\n2,y\n1,x\n",
        },
        {"all_csv": "id,model,epoch,answer,truth\n1,a,2,y,x\n1,a,1,x,x\n2,a,1,y,y\n1,b,1,x,x\n2,b,1,x,y\n"},
    ],
)
def test_tables_are_joined_by_id(files, tmp_path):
    pool = votesack.collect(write(tmp_path, **files))
    assert (pool.examples, accuracies(pool)) == (2, {"a": 1, "b": 0.5})


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("answer\nx\n", "never joined by position"),
        ("id,answer\n9,x\n", "no example id is common"),
        ("id,answer,truth\n1,x,y\n", "row 2: the id '1' has the truth 'y', but 'x' in"),
        ("id,answer\n,x\n", "row 2: the example's id is empty"),
    ],
)
def test_tables_that_do_not_join_are_refused(other, words, tmp_path):
    with refused(words):
        votesack.collect(write(tmp_path, a_csv="id,answer,truth\n1,x,x\n", b_csv=other))


def test_without_truths_they_are_inferred(tmp_path):
    pool = votesack.collect(write(tmp_path, a_csv="id,answer\n1,x\n2,y\n", b_csv="id,answer\n1,x\n2,y\n"))
    assert said(pool, "2 examples have no truth")


def test_labels_survive_the_round_trip_and_stay_text(tmp_path):
    labels = ["=1+1", "-x", "@home", "'=1+1", "two\nlines", 'say "a,b"', "01", "-3", "\x1b[2J"]
    rows = [{"id": f"={row}+", "truth": label, "answer": label} for row, label in enumerate(labels)]
    votesack.collect(write(tmp_path, **{"=a_jsonl": json_lines(rows)}), out=tmp_path / "out")
    pool = votesack.read_pool(tmp_path / "out/members.csv", tmp_path / "out/votes.csv")
    assert (pool.names, pool.votes.labels) == (("=a",), (*labels[:-1], r"\x1b[2J"))
    with (tmp_path / "out/votes.csv").open(encoding="utf-8", newline="") as stream:
        assert not [cell for row in csv.reader(stream) for cell in row if cell.startswith(("=", "@", "-x"))]


def test_only_our_own_files_are_replaced(tmp_path):
    write(tmp_path, a_csv="id,answer,truth\n1,x,x\n2,y,y\n")
    assert votesack.collect(tmp_path, out=tmp_path).names == votesack.collect(tmp_path, out=tmp_path).names
    with refused("its own input"):
        votesack.collect(tmp_path / "votes.csv", out=tmp_path)
    with refused("did not write it, or it was edited"):
        votesack.collect(write(tmp_path, votes_csv="costly"), out=tmp_path)


PLAIN = '{"truth": "1", "a": "1", "b": "2"}\n{"truth": "2", "a": "2", "b": ""}\n'


@pytest.mark.parametrize("name", ["votes.jsonl", "votes.NDJSON", "votes.jsonl.gz"])
@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n").rstrip(),
        '{"Truth": 1, "b": 2.0, "A": " 1"}\n{"a": 2, "TRUTH ": 2, "more": {"nested": []}}\n',
        PLAIN.replace('""', "null") + "{}\n",
    ],
)
def test_json_lines_is_an_ordinary_table(name, text, tmp_path):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    votes = votesack.read_pool({"name": ["a", "b"]}, tmp_path / name).votes
    assert (votes.labels, votes.codes.tolist()) == (("1", "2"), [[0, 1], [1, -1]])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"truth": ', "line 4: it is not valid JSON"),
        ("[1]", "line 4: it should be an object"),
        ('{"a": 1, "a": 2}', "line 4: .* 'a' appears twice"),
        ("[" * 100_000, "line 4: .* nested too deeply"),
        ('{"a": 1}', "row 4, column 'truth': the cell is empty"),
    ],
    ids=range(5),
)
def test_bad_json_lines_are_refused_by_line(line, words, tmp_path):
    with refused(words):
        votesack.read_pool({"name": ["a", "b"]}, write(tmp_path, v_jsonl=f"{PLAIN}\n{line}") / "v.jsonl")


def test_gzip_is_held_to_the_limits(tmp_path, monkeypatch):
    path, packed = tmp_path / "votes.csv.gz", gzip.compress(b"truth;a\n" + b"x;x\ny;x\n" * 500)
    path.write_bytes(packed)
    assert votesack.read_pool({"name": ["a"]}, path).examples == 1000
    path.write_bytes(packed[:-10])
    with refused("damaged or cut short"):
        votesack.read_pool({"name": ["a"]}, path)
    path.write_bytes(packed)
    monkeypatch.setattr(limits, "UNPACKED_BYTES", limits.Limit(1000, "unpacked bytes"))
    with refused("over the limit of 1,000 unpacked bytes"):
        votesack.read_pool({"name": ["a"]}, path)
