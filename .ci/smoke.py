"""Touches the dependencies that the commands in .ci/lowest do not."""

from pathlib import Path

import openpyxl
import polars as pl
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB

import votesack

members = {"name": ["a", "b", "c"], "accuracy": [0.8, 0.8, 0.8]}
pl.DataFrame(members).write_parquet("members.parquet")
book = openpyxl.Workbook()
for row in (list(members), *zip(*members.values(), strict=True)):
    book.active.append(row)
book.save("members.xlsx")
for name in ("members.parquet", "members.xlsx"):
    assert votesack.select(name, selector="exhaustive").members == ["a", "b", "c"]

Path("pool.yaml").write_text(
    "data: sklearn:breast_cancer\n"
    "members: {a: {kind: sklearn, name: RidgeClassifier, params: {class_weight: {0: 1, 1: 5}}}}"
)
assert votesack.make_pool("pool.yaml", "pool").accuracy[0] > 0.8

X, y = load_iris(return_X_y=True)
assert votesack.BudgetedVotingClassifier([("bayes", GaussianNB())]).fit(X, y).score(X, y) > 0.9
