"""Typed values give the same pool and the same decisions as the text that spells them."""

import csv
import enum
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from votesack.errors import VotesackError

NAMES = {"name": ["a", "b"]}
PLAIN = votesack.select({"name": ["a"], "accuracy": [0.9]}).ensemble


def contents(pool):
    return pool.votes.labels, pool.votes.truth.tolist(), pool.votes.codes.tolist()


def spelt(pool):
    text = np.array([*pool.votes.labels, None])
    return text[pool.votes.truth].tolist(), text[pool.votes.codes].tolist()


KINDS = [
    st.integers(-2, 3),
    st.sampled_from([0.0, 0.1, 2.5, -1.0, 1.234]),
    st.booleans(),
    st.sampled_from(["x", "NA", "01", "é", "a, b"]),
]


@st.composite
def typed_tables(draw):
    values, rows = draw(st.sampled_from(KINDS)), draw(st.integers(1, 6))
    column = partial(st.lists, min_size=rows, max_size=rows)
    return {"truth": draw(column(values)), **{name: draw(column(values | st.none())) for name in "ab"}}


@pytest.mark.slow
@given(typed_tables())
def test_one_table_gives_one_pool_by_every_road(tmp_path, table):
    frame = pl.DataFrame(table)
    with (tmp_path / "v.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([table, *zip(*table.values(), strict=True)])
    pd.DataFrame(table).to_excel(tmp_path / "v.xlsx", index=False)
    roads = [tmp_path / "v.xlsx", table, frame, pa.table(table), pd.DataFrame(table), frame.to_dict()]
    roads += [
        pd.DataFrame(table).convert_dtypes(dtype_backend=name) for name in ("numpy_nullable", "pyarrow")
    ]
    roads += [
        pd.DataFrame(table).astype("category"),
        {name: pa.array(cells) for name, cells in table.items()},
    ]
    # Reading Parquet starts a process, which is too slow for every case.
    if len(frame) == 6:
        frame.write_parquet(tmp_path / "v.parquet")
        roads.append(tmp_path / "v.parquet")
    expected = contents(votesack.read_pool(NAMES, tmp_path / "v.csv"))
    assert [contents(votesack.read_pool(NAMES, road)) for road in roads] == [expected] * len(roads)


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (np.round([-0.2, 0.9]), ["0", "1"]),
        (["-0.0", "1.0"], ["0", "1"]),
        (pa.array([None, 1]), [None, "1"]),
        (list(pa.array([None, 1])), [None, "1"]),
        (pd.array([None, 2**60 + 1], dtype="Int64"), [None, str(2**60 + 1)]),
        (pl.Series([None, 2**60 + 1]), [None, str(2**60 + 1)]),
        (pl.Series([float("nan"), 0.1], dtype=pl.Float32), [None, "0.1"]),
        (np.ma.array([0, 1], mask=[True, False]), [None, "1"]),
        ([np.array([0]), [1]], ["0", "1"]),
        ([True, 1], ["True", "1"]),
        ([Decimal("0"), Decimal("1.00")], ["0", "1"]),
    ],
)
def test_typed_cells(answers, labels):
    assert spelt(votesack.read_pool({"name": ["a"]}, {"truth": [2, 2], "a": answers}))[1] == [labels]
    assert PLAIN.decide_many(lambda name, rows: answers, 2) == labels


def test_a_cell_that_is_no_label_is_refused_but_other_columns_may_hold_anything():
    with pytest.raises(VotesackError, match=r"column 'a': \[1, 2\] is no label"):
        votesack.read_pool({"name": ["a"]}, {"truth": [1], "a": [[1, 2]]})
    members = {"model": [object()], "name": ["a"]}
    assert votesack.read_pool(members, {"prompt": [{}], "truth": [1], "a": [1]}).accuracy == [1]


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]", "float16"])
def test_narrow_costs_add_up(dtype):
    members = pd.DataFrame({"name": list("abc"), "cost": [0.1] * 3, "accuracy": [0.8] * 3}).astype(
        {"cost": dtype}
    )
    assert votesack.select(members, 0.3).members == list("abc")


@pytest.mark.parametrize("labels", [("true", "false"), ("TRUE", "FALSE"), ("01", "02"), ("2.50", "1e3")])
def test_a_table_gives_the_same_decisions_once_pandas_has_read_it(write, labels):
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=300)
    columns = [truth, *(truth ^ (rng.random(300) > chance) for chance in (0.1, 0.7, 0.7))]
    path = write("truth,a,b,c\n" + "\n".join(map(",".join, np.array(labels)[np.transpose(columns)])))
    ensemble = votesack.select({"name": list("abc")}, votes=path, estimate=False).ensemble
    frame, expected = pd.read_csv(path), ensemble.predict(path)
    assert ensemble.predict(frame) == expected
    assert [ensemble.decide(row.get) for row in frame.to_dict("records")] == expected
    mixed = frame.assign(a=pd.read_csv(path, dtype=str)["a"])
    assert votesack.read_pool({"name": list("abc")}, mixed).accuracy == pytest.approx(
        [0.1, 0.7, 0.7], abs=0.06
    )
    if labels[0].isalpha():
        learned = votesack.select({"name": list("abc")}, votes=frame, estimate=False).ensemble
        assert learned.predict(path) == [label.title() for label in expected]


def test_a_number_that_two_labels_spell_is_refused():
    with pytest.raises(VotesackError, match="the value 1 could be '01', '001'"):
        votesack.read_pool({"name": ["a"]}, {"truth": ["01", "001"], "a": [1, 1]})


def test_series_are_joined_by_their_index():
    truth = pd.Series(["x", "y", "z"], index=[7, 8, 9])
    assert votesack.read_pool({"name": ["a"]}, {"truth": truth, "a": truth[::-1]}).accuracy == [1]
    assert votesack.read_pool({"name": ["a", "b"], "cost": pd.Series({"b": 9, "a": 1})}).cost.tolist() == [
        1,
        9,
    ]
    for others in ({"a": truth.reset_index(drop=True)}, {"a": truth[::-1], "id": [1, 2, 3]}):
        with pytest.raises(VotesackError, match="index"):
            votesack.read_pool({"name": ["a"]}, {"truth": truth, **others})


@pytest.mark.parametrize("index_name", [None, "row"])
def test_a_pool_does_not_learn_from_a_stored_index(tmp_path, index_name):
    table = pd.DataFrame({"x": np.random.default_rng(0).random(200), "truth": [0] * 100 + [1] * 100})
    table.index = pd.Index(np.arange(200) ** 2, name=index_name)
    table.to_parquet(tmp_path / "data.parquet")
    table.rename_axis("Unnamed: 0").to_csv(tmp_path / "data.csv")
    for name in ("data.parquet", "data.csv"):
        members = {"tree": {"kind": "sklearn", "name": "DecisionTreeClassifier"}}
        assert (
            votesack.make_pool({"data": str(tmp_path / name), "members": members}, tmp_path).accuracy < 0.62
        )


def test_a_cost_column_under_another_name_is_honoured_everywhere(cli, write):
    members = write("name,memory,Price (USD),accuracy\na,1,9,0.8\nb,1,1,0.8\nc,1,2,0.8\n")
    result = votesack.select(members, {"memory": 5, "Price (USD)": 12})
    assert (result.cost, result.ensemble.order, result.best_single.name) == (12, list("bca"), "b")
    assert result.expected_cost == pytest.approx(3 + 9 * 0.32)
    assert [point.cost for point in votesack.frontier(members, {"Price (USD)": 12})] == [1, 12]
    shown = cli("select", members, "--budget", "Price (USD)=12").out
    assert ["a", "9", "80.00%"] in [line.split() for line in shown.splitlines()]
    assert "12, of a budget of 12; 5.88 on average" in shown


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        (np.array([1]), "1"),
        (np.array([[2.0]]), "2"),
        (["x"], "x"),
        (pd.Series([3]), "3"),
        (Colour.RED, "red"),
    ],
)
def test_a_callback_s_one_value_is_unwrapped(reply, label):
    assert PLAIN.decide(lambda name: reply) == label


async def coroutine():
    return "x"


@pytest.mark.parametrize(
    "make",
    [coroutine, dict, ValueError, lambda: np.array([1, 2]), list, object, lambda: iter("x"), lambda: b"x"],
)
def test_a_reply_that_is_no_label_names_the_member(make):
    for use in (lambda: PLAIN.decide(lambda name: make()), lambda: PLAIN.decide_many(lambda *_: [make()], 1)):
        with pytest.raises(VotesackError, match=r"^'a' answered"):
            use()


@pytest.mark.parametrize("replies", ["xy", {0: "x", 1: "y"}, None])
def test_a_batch_that_is_no_sequence_names_the_member(replies):
    with pytest.raises(VotesackError, match=r"^'a' answered"):
        PLAIN.decide_many(lambda name, rows: replies, 2)
