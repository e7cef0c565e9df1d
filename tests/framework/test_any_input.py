"""Any input gives a result or a VotesackError, and what is past a limit is refused before it is held."""

import csv
import io
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import votesack
from votesack import VotesackError
from votesack.experiments.plan import plan

ENSEMBLE = (Path(__file__).parent.parent / "fixtures/ensemble-format-1.json").read_text()
CELL = st.sampled_from(
    [
        "name",
        "cost",
        "accuracy",
        "truth",
        "truth_x",
        "truth_y",
        "a_x",
        "a_y",
        "task",
        "worker",
        "label",
        "a",
        "b",
        "",
        "0",
        "1",
        "0.5",
        "0,5",
        "1,000",
        "-1",
        "1e308",
        "1e-320",
        "50%",
        "$",
        '"',
        '"a',
        "Total",
        "٣",
        "²",
    ]
) | st.text(max_size=3)
TABLES = st.builds(
    lambda header, rows, separator, end: end.join(separator.join(row) for row in [header, *rows]).encode(),
    st.sampled_from([["name", "cost", "accuracy"], ["truth", "a", "b"], ["task", "worker", "label", "truth"]])
    | st.lists(CELL, max_size=4),
    st.lists(st.lists(CELL, min_size=3, max_size=4), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
WORDS = st.sampled_from(
    [
        "kind",
        "grid",
        "members",
        "votes",
        "pool",
        "objective",
        "provider",
        "selector",
        "budget",
        "seed",
        "classifier",
        "data",
        "holdout",
        "classes",
        "multiclass",
        "majority",
        "m.csv",
        "sklearn:iris",
        "entropy-soft",
        "vote",
        "a",
    ]
) | st.text(max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 100)), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.none() | st.tuples(st.integers(0, 3), st.integers(0, 3), CELL),
)
def test_any_table(write, figures, separator, end, damage):
    """Every case asserts: the right values, or else a refusal that names the file and follows from damage."""
    rows = [[f"m{row}", str(cost), f"{percent}%", "note"] for row, (cost, percent) in enumerate(figures)]
    row, column, cell = damage or (0, 3, "")
    rows[row := row % len(rows)][column] = cell
    path = write(end.join(map(separator.join, [["name", "cost", "accuracy", "remark"], *rows])))
    try:
        pool = votesack.read_pool(path)
        read = dict(zip(pool.names, zip(pool.cost, (100 * pool.accuracy).round(9), strict=True), strict=True))
    except VotesackError as error:
        refusal = str(error)
    else:
        refusal = None
        intact = {f"m{place}": pair for place, pair in enumerate(figures) if not damage or place != row}
        assert intact.items() <= read.items()
    assert refusal is None or (damage and str(path) in refusal)


@given(TABLES | st.binary(max_size=60), st.sampled_from(["t.csv", "t.csv", "t.xlsx", "t.parquet"]))
def test_junk_raises_only_our_error(write, content, name):
    path = write(content, name)
    with suppress(VotesackError):
        assert 0 <= votesack.select(path, 10).accuracy <= 1
    with suppress(VotesackError):
        assert 0 <= votesack.select({"name": ["a"]}, votes=path).accuracy <= 1


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(["xlsx", "parquet"]), st.integers(0, 9999), st.integers(1, 255))
@example("parquet", 131, 119).via("a page on which polars aborts")
def test_any_damage_to_a_binary_table(write, suffix, place, bits):
    frame, content = pl.DataFrame({"name": ["a", "b"], "accuracy": [0.5, 0.7]}), io.BytesIO()
    frame.write_excel(content) if suffix == "xlsx" else frame.write_parquet(content)
    damaged = bytearray(content.getvalue())
    damaged[place % len(damaged)] ^= bits
    with suppress(VotesackError):
        assert len(votesack.read_pool(write(bytes(damaged), f"t.{suffix}"))) <= 2


LABEL = st.text(st.sampled_from('ab01NA ,;\t|"\n'), max_size=4).map(str.strip)


@given(
    st.lists(st.tuples(LABEL.filter(bool), LABEL), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.booleans(),
)
@example([("0 \n0", 'a" \n \nb')], ",", False)
def test_what_a_csv_writer_wrote_is_read_back_exactly(write, rows, separator, quote_all):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=int(quote_all)).writerows([("truth", "a"), *rows])
    # In a tab-separated file, such a cell cannot be told from a stray quote, and may be refused.
    assume(separator != "\t" or not any({"\t", "\n"} <= set("".join(row)) for row in rows))
    votes = votesack.read_pool({"name": ["a"]}, write(text.getvalue())).votes
    labels = [*votes.labels, ""]
    assert [
        (labels[truth], labels[answers]) for truth, answers in zip(votes.truth, votes.codes[0], strict=True)
    ] == rows


@given(
    st.dictionaries(WORDS, VALUES, max_size=3), st.lists(st.tuples(WORDS, WORDS).map("=".join), max_size=1)
)
def test_any_config(write, document, overrides):
    write("name,accuracy\na,0.5\n", "m.csv")
    with suppress(VotesackError):
        assert plan(write(json.dumps({"members": "m.csv", **document}), "e.json"), overrides).tasks


@given(st.text("ab:=[]{}&*!-?<|>'\"#.1 \n", max_size=25), st.sampled_from(["toml", "yaml", "json"]))
def test_any_config_text(write, text, syntax):
    with pytest.raises(VotesackError):
        plan(write(text, f"e.{syntax}"), [])


@given(st.data(), VALUES)
def test_any_change_to_an_ensemble(write, data, value):
    node = document = json.loads(ENSEMBLE)
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.booleans()):
            break
        node = node[key]
    node[key] = value
    with suppress(VotesackError):
        assert (
            len(votesack.load(write(json.dumps(document), "e.json")).predict(dict.fromkeys("abc", ("cat",))))
            == 1
        )


@pytest.mark.parametrize(
    ("text", "syntax", "message"),
    [
        ("a: !!python/object/apply:os.getpid []", "yaml", "not valid YAML"),
        ("seed: 1\nseed: 2", "yaml", "duplicate key"),
        ('{"seed": 1, "seed": 2}', "json", "'seed' appears twice"),
        ("a: &a [*a]", "yaml", "levels of nesting"),
        ("[" * 50_000, "json", "levels of nesting"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "yaml",
            "aliases",
        ),
        ("#" * 300_000, "toml", "bytes in a config file"),
        (
            "[grid]\n" + "".join(f"{key} = {list(range(1, 51))}\n" for key in ("seed", "budget", "folds")),
            "toml",
            "runs in a grid",
        ),
    ],
    ids=lambda text: text[:16],
)
def test_a_hostile_config_is_refused(write, text, syntax, message):
    with pytest.raises(VotesackError, match=message):
        plan(write(text, f"e.{syntax}"), [])


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with setrlimit")
@pytest.mark.slow
def test_limits_hold_under_a_cap_on_memory(write, tmp_path):
    names = [f"m{place}" for place in range(1000)]
    members = write("name\n" + "\n".join(names), "members.csv")
    with write(",".join(["truth", *names]) + "\n", "votes.csv").open("ab") as votes:
        votes.write(b"\n" * 600_000)
        # The rest is a hole, which takes no room on disk.
        votes.write(b"1," * 1000 + b"1\n")
        votes.truncate(2**30)
    cases = {
        "cells in a votes table": ["select", members, "--votes", tmp_path / "votes.csv"],
        "1,000,000 members": ["select", write("name\n" + "a\n" * 1_100_000, "many.csv")],
        "characters in a line": ["select", write("x" * 2**26, "line.csv")],
        "members in a p(n,k) table": ["pnk", 10**9],
        "trials: should be less": ["pnk", 3, "--provider", "spatial", "--set", "provider.trials=1000000000"],
    }
    capped = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29)); import votesack.__main__"
    )
    for message, arguments in cases.items():
        ran = subprocess.run(
            [sys.executable, "-c", capped, *map(str, arguments)],
            capture_output=True,
            text=True,
            env={"OPENBLAS_NUM_THREADS": "1"},
        )
        assert (ran.returncode, message in ran.stderr) == (2, True), ran.stderr
