"""Time and memory of `collect` on generated logs."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic_core import to_json
from scale import timed

if sys.version_info >= (3, 14):
    import zipfile
else:
    from backports.zstd import zipfile

MEMBERS = 20
RUNS = 3
TREE = Path(__file__).resolve().parent.parent
DATE = "2026-01-01T00-00-00.000000"


@dataclass
class Quiz:
    """Questions with four choices, and each member's log likelihoods of them."""

    examples: int

    @cached_property
    def truths(self) -> list[int]:
        return np.random.default_rng(0).integers(4, size=self.examples).tolist()

    def question(self, row: int) -> str:
        return f"A shop had {row} crates of pears, and sold some of them each day. How many were left then?"

    def choices(self, row: int) -> list[str]:
        return [str(4 * row + place) for place in range(4)]

    def likelihoods(self, member: int) -> np.ndarray:
        noise = np.random.default_rng(member + 1).normal(-5, 1, (self.examples, 4))
        return noise + (1 + member / MEMBERS) * np.eye(4)[self.truths]

    def table(self, member: int) -> pl.DataFrame:
        letters = np.array(list("ABCD"))
        answers = letters[self.likelihoods(member).argmax(axis=1)]
        return pl.DataFrame({"id": range(self.examples), "truth": letters[self.truths], "answer": answers})


def write_lm_eval(
    folder: Path, quiz: Quiz, fields: Callable[[Quiz, int, list[float]], dict[str, Any]]
) -> None:
    hashes = dict.fromkeys(["doc_hash", "prompt_hash", "target_hash"], "0" * 64)
    for member in range(MEMBERS):
        (folder / f"m{member}").mkdir()
        with (folder / f"m{member}/samples_quiz_{DATE}.jsonl").open("w") as stream:
            for row, likelihoods in enumerate(quiz.likelihoods(member).tolist()):
                doc = {"question": quiz.question(row), "choices": quiz.choices(row)}
                record = {"doc_id": row, "doc": doc, **fields(quiz, row, likelihoods), "filter": "none"}
                print(json.dumps(record | hashes), file=stream)


def multiple_choice(quiz: Quiz, row: int, likelihoods: list[float]) -> dict[str, Any]:
    responses = [[str(likelihood), "False"] for likelihood in likelihoods]
    return {
        "target": str(quiz.truths[row]),
        "arguments": {
            f"gen_args_{place}": {"arg_0": quiz.question(row), "arg_1": f" {choice}"}
            for place, choice in enumerate(quiz.choices(row))
        },
        "resps": [[response] for response in responses],
        "filtered_resps": responses,
        "metrics": ["acc"],
        "acc": float(likelihoods.index(max(likelihoods)) == quiz.truths[row]),
    }


def short_answer(quiz: Quiz, row: int, likelihoods: list[float]) -> dict[str, Any]:
    choices = quiz.choices(row)
    answer, truth = choices[likelihoods.index(max(likelihoods))], choices[quiz.truths[row]]
    return {
        "target": truth,
        "arguments": {"gen_args_0": {"arg_0": quiz.question(row), "arg_1": {"until": ["\n\n"]}}},
        "resps": [[f"{'Take away what was sold. ' * 8}The answer is {answer}."]],
        "filtered_resps": [answer],
        "metrics": ["exact_match"],
        "exact_match": float(answer == truth),
    }


def inspect_samples(quiz: Quiz, member: int) -> Iterator[dict[str, Any]]:
    usage = {"input_tokens": 40, "output_tokens": 5, "total_tokens": 45}
    for row, truth, answer in quiz.table(member).iter_rows():
        yield {
            "id": row,
            "epoch": 1,
            "input": quiz.question(row),
            "target": truth,
            "output": {"completion": answer, "usage": usage},
            "scores": {"match": {"value": "C" if answer == truth else "I", "answer": answer}},
            "model_usage": {f"m{member}": usage},
        }


def inspect_header(member: int) -> dict[str, Any]:
    return {"status": "success", "eval": {"model": f"m{member}", "task": "quiz"}}


def write_inspect_json(folder: Path, quiz: Quiz) -> None:
    for member in range(MEMBERS):
        log = inspect_header(member) | {"samples": list(inspect_samples(quiz, member))}
        (folder / f"m{member}.json").write_text(json.dumps(log))


def write_inspect_archives(folder: Path, quiz: Quiz) -> None:
    for member in range(MEMBERS):
        samples = inspect_samples(quiz, member)
        write_archive(folder / f"m{member}.eval", inspect_header(member), samples, zipfile.ZIP_DEFLATED)


def write_archive(path: Path, header: dict[str, Any], samples: Iterable[dict[str, Any]], method: int) -> None:
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("header.json", json.dumps(header))
        for sample in samples:
            archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))


def write_transcripts(folder: Path, quiz: Quiz, suffix: str) -> None:
    """Logs that Inspect itself wrote, with their samples of 7 kB repeated."""
    sources = sorted(TREE.glob("tests/fixtures/logs/inspect-choices/*.eval"))
    for member in range(MEMBERS):
        source = sources[member % len(sources)]
        with zipfile.ZipFile(source) as archive:
            texts = {name: archive.read(name).decode() for name in archive.namelist()}
        parts = {
            name: json.loads(text.replace(f"mockllm/{source.stem}", f"m{member}"))
            for name, text in texts.items()
        }
        header = parts["header.json"]
        real = [part for name, part in parts.items() if name.startswith("samples/")]
        samples = [real[row % len(real)] | {"id": row} for row in range(quiz.examples)]
        path = folder / f"m{member}{suffix}"
        if suffix == ".json":
            path.write_bytes(to_json(header | {"samples": samples}, indent=2))
        else:
            write_archive(path, header, samples, zipfile.ZIP_ZSTANDARD)


def write_each(folder: Path, quiz: Quiz, suffix: str, write: Callable[[pl.DataFrame, Path], None]) -> None:
    for member in range(MEMBERS):
        write(quiz.table(member), folder / f"m{member}{suffix}")


def write_long(folder: Path, quiz: Quiz) -> None:
    tables = [quiz.table(member).with_columns(model=pl.lit(f"m{member}")) for member in range(MEMBERS)]
    pl.concat(tables).write_csv(folder / "all.csv")


LOGS: dict[str, Callable[[Path, Quiz], None]] = {
    "lm-eval, multiple choice": lambda folder, quiz: write_lm_eval(folder, quiz, multiple_choice),
    "lm-eval, short answers": lambda folder, quiz: write_lm_eval(folder, quiz, short_answer),
    "Inspect, JSON": write_inspect_json,
    "Inspect, .eval": write_inspect_archives,
    "a CSV for each member": lambda folder, quiz: write_each(folder, quiz, ".csv", pl.DataFrame.write_csv),
    "JSON Lines for each": lambda folder, quiz: write_each(folder, quiz, ".jsonl", pl.DataFrame.write_ndjson),
    "one long CSV": write_long,
}


def measured(logs: str) -> tuple[float, float]:
    """Seconds and gigabytes."""
    with tempfile.TemporaryDirectory() as out:
        return timed("collect", logs, "--out", out)[:2]


def main(*, quick: bool) -> None:
    quiz = Quiz(50 if quick else 50_000)
    print(f"{MEMBERS} members × {quiz.examples:,} examples")
    for title, write in LOGS.items():
        with tempfile.TemporaryDirectory() as logs:
            write(Path(logs), quiz)
            seconds, gigabytes = np.median([measured(logs) for _ in range(1 if quick else RUNS)], axis=0)
        print(f"{title:<26} {seconds:5.1f} s {gigabytes:5.2f} GB", flush=True)
