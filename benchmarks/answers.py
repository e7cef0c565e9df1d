"""Agreement among scored answers, lots and samples, beside the reference methods; and JSON's speed."""

import json
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from types import ModuleType
from typing import Any

import numpy as np
import polars as pl
from check_references import cases
from soft import halves, row

import votesack
from votesack import plugin

SAMPLE_REFERENCES = ("majority", "adaptive", "weak_then_strong", "as_members", "trial")


def held_out(pool: votesack.Pool, case: dict[str, Any]) -> Any:
    """The means of the accuracy, of the cost as a share of the budget, and of a selection's seconds."""
    runs = []
    for seen, new in halves(pool, case["seeds"]):
        started = time.perf_counter()
        result = votesack.select(seen, mean_budget=case["mean_budget"], estimate=False)
        seconds = time.perf_counter() - started
        with warnings.catch_warnings(action="ignore"):
            found = result.ensemble.evaluate(new)
        runs.append((found.value, found.mean_cost / case["mean_budget"], seconds))
    return np.mean(runs, axis=0)


def _print(titles: list[str], chosen: list[dict[str, Any]], figures: Any) -> None:
    print(f"| pool | mean budget | {' | '.join(titles)} |")
    table = []
    for case in chosen:
        table.append(figures(case))
        print(f"| {case['pool']} | {case['mean_budget']} | {row(table[-1])} |", flush=True)
    print(f"| mean | | {row(np.mean(table, axis=0))} |\n")


def agreement(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    """`text_zeroeval`'s answers with `scores_zeroeval`'s marks in place of the truths."""
    texts, scores = (
        pl.read_csv(folder / "data" / name / "votes.csv", infer_schema=False)
        for name in ("text_zeroeval", "scores_zeroeval")
    )
    both = texts.drop("truth").with_columns(scores.select(pl.col("^.*_score$")))
    members = folder / "data" / "text_zeroeval" / "members.csv"
    pools = [
        votesack.read_pool(members, votes, inputs=inputs)
        for votes, inputs in ((both, ["category", "prompt"]), (both, None), (scores, ["category", "prompt"]))
    ]
    chosen = [case for case in cases(folder, "routing") if case["pool"] == "text_zeroeval"]
    _print(
        ["votesack", "cost / budget", "seconds", "no inputs", "no answers", "lottery", "trial, with truths"],
        chosen[: 1 if quick else None],
        lambda case: [
            *held_out(pools[0], case),
            *(held_out(pool, case)[0] for pool in pools[1:]),
            case["mixed_singles"],
            case["trial"],
        ],
    )


def samples(folder: Path, peers: ModuleType | None, *, quick: bool) -> None:
    def figures(case: dict[str, Any]) -> list[float]:
        data = folder / "data" / case["pool"]
        pool = votesack.read_pool(data / "members.csv", data / "votes.csv")
        case = case | {"seeds": 1} if quick else case
        draws = np.random.default_rng(0).random((len(pool), pool.examples))
        shuffled = pool.rearranged(np.argsort(draws + np.array(pool.first_sample)[:, np.newaxis], axis=0))
        return [*held_out(pool, case), held_out(shuffled, case)[0], *map(case.get, SAMPLE_REFERENCES)]

    chosen = cases(folder, "samples")
    _print(
        ["votesack", "cost / budget", "seconds", "samples shuffled", *SAMPLE_REFERENCES],
        chosen[::4] if quick else chosen,
        figures,
    )


def _invoice(number: int, words: int) -> dict[str, Any]:
    """About 2 kB of JSON. With fewer words in each item, it has more values."""
    item = {"name": "widget " * words, "quantity": number, "price": number % 9973 / 100, "taxed": True}
    return {"number": number, "total": 12.0, "items": [item] * (2000 // (len(json.dumps(item)) + 2))}


def json_speed(*, quick: bool) -> None:
    key = plugin.AnswerFormat.of("json").key
    print("| two answers | values in each | ms to compare |")
    for words in (1, 5, 30):
        one = json.dumps(value := _invoice(1234, words))
        other = f"```json\n{json.dumps(value, sort_keys=True)}\n```"
        seconds = min(repeat("key(one) == key(other)", number=200, globals=locals())) / 200
        print(f"| {len(one):,} bytes | {4 * len(value['items']) + 2} | {1e3 * seconds:.3f} |")
    print("| no answer | ms |")
    for name, text in {"1,000,000 deep": "[" * 500_000 + "]" * 500_000, "100 MB": f'"{"a" * 10**8}"'}.items():
        print(f"| {name} | {1e3 * min(repeat(partial(key, text), number=1)):.2f} |")
    print("| answers of 2 kB, all different | seconds to read | µs each |")
    for count in (4000,) if quick else (250_000, 500_000, 1_000_000):
        with TemporaryDirectory(dir=".") as scratch, (path := Path(scratch) / "votes.csv").open("w") as file:
            file.write("truth,a,b,c\n")
            for start in range(0, count, 4):
                cells = (json.dumps(_invoice(start + place, 5)).replace('"', '""') for place in range(4))
                file.write('"' + '","'.join(cells) + '"\n')
            file.flush()
            started = time.perf_counter()
            votesack.read_pool({"name": list("abc")}, path)
            seconds = time.perf_counter() - started
        print(f"| {count:,} | {seconds:.1f} | {1e6 * seconds / count:.0f} |", flush=True)
