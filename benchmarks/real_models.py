"""Records four real models on 600 reviews, chooses a cascade, and serves the other 300 through the gateway.
Then it labels all 900 under a promise.

    python benchmarks/real_models.py FOLDER --llama-server PATH --work DIR

FOLDER holds data/reviews/data.csv and tools/to_gguf.py. It needs llama.cpp's server, and the packages openai,
torch, transformers, gguf, safetensors and ml_dtypes. Costs are measured times, so keep the machine idle.
With the same DIR, the models and the recording are used again.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import eq
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit
from urllib.request import urlopen

from openai import OpenAI

import votesack

CONFIG = Path(__file__).parent.parent / "examples/recording/real-models.toml"
RECORDED, PROMISE = 600, 0.9
SECONDS_TO_START = 60


@contextmanager
def llama_server(program: Path, model: Path, port: int) -> Iterator[None]:
    address = ["--host", "127.0.0.1", "--port", str(port)]
    # Without the caches of prompts, a row's time does not depend on which rows came before it.
    command = [program, "--model", model, *address, "--no-cache-prompt", "--cache-ram", "0"]
    # OpenMP's threads would spin for 200 ms after each reply, and slow down the member that is timed next.
    environment = os.environ | {"KMP_BLOCKTIME": "1"}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet) as server:
        try:
            wait_for(server, port)
            yield
        finally:
            server.terminate()


def wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    for _ in range(SECONDS_TO_START):
        time.sleep(1)
        if server.poll() is not None:
            break
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
            return
    sys.exit(f"llama.cpp's server did not start on port {port}; is the port in use?")


def command(*arguments: object) -> None:
    print("\n$ votesack", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "votesack", *map(str, arguments)], check=True)


@contextmanager
def gateway(*arguments: object) -> Iterator[OpenAI]:
    serving = [sys.executable, "-m", "votesack", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                assert "not called as it was recorded" not in line, line
                if line.startswith("Serving"):
                    break
            yield OpenAI(base_url=line.split()[-1], api_key="unused", max_retries=0)
        finally:
            server.terminate()


def user(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def check_a_router(work: Path, members: dict[str, dict[str, str]]) -> None:
    """Free text, streams and JSON, from the servers themselves. The router's scores are made up."""
    config = {
        name: {key: own[key] for key in ("kind", "base_url", "model")} | {"cost": 1}
        for name, own in members.items()
    }
    (work / "router-models.json").write_text(json.dumps({"members": config}))
    topics = list(members) * 50
    votes = {"topic": topics, **{f"{name}_score": [own == name for own in topics] for name in members}}
    votesack.select(votes=votes, inputs=["topic"], estimate=False).ensemble.save(work / "router.json")
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
    with gateway(work / "router.json", work / "router-models.json") as client:
        for name in members:
            fields = {"model": "any", "metadata": {"topic": name}, "temperature": 0, "max_tokens": 60}
            create = partial(client.chat.completions.create, messages=user("Describe Oslo."), **fields)
            whole, started = create(), time.perf_counter()
            stream = create(stream=True, stream_options={"include_usage": True})
            times, chunks = zip(*((time.perf_counter() - started, chunk) for chunk in stream), strict=True)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
            assert text == whole.choices[0].message.content, "the stream is not the reply"
            assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
            print(f"{name} streamed {len(chunks)} chunks, from {times[0]:.2f} s to {times[-1]:.2f} s.")
            shaped = create(
                response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": city}}
            )
            assert json.loads(shaped.choices[0].message.content)["city"] in ("Oslo", "Rome")


def check(folder: Path, work: Path) -> None:
    with (folder / "data/reviews/data.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    with (work / "recorded.csv").open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows[:RECORDED])

    members, votes, log = work / "pool/members.csv", work / "pool/votes.csv", work / "served.jsonl"
    command("record", CONFIG, work / "recorded.csv", "--out", work / "pool")
    command("frontier", members, "--votes", votes, "--cascade")

    pool = votesack.read_pool(members, votes)
    points = votesack.frontier(pool, cascade=True)
    (chosen,) = [point for point in points if point.cheapest_within_noise]
    chosen.ensemble.save(work / "ensemble.json")
    log.unlink(missing_ok=True)
    with gateway(work / "ensemble.json", CONFIG, "--log", log) as client:
        for row in rows[RECORDED:]:
            client.chat.completions.create(
                model="any", messages=user(row["prompt"]), metadata={"truth": row["truth"]}
            )
    decisions = [SimpleNamespace(**json.loads(line)["decision"]) for line in log.read_text().splitlines()]
    command("evaluate", work / "ensemble.json", log)

    right = [decision.label == row["truth"] for decision, row in zip(decisions, rows[RECORDED:], strict=True)]
    accuracy = sum(right) / len(right)
    seconds = sum(decision.cost for decision in decisions) / len(decisions)
    estimate, best = chosen.estimate, pool.accuracy.argmax()
    print(f"\nThe best member is {pool.names[best]}: {pool.accuracy[best]:.1%} at {pool.cost[best]:.3g} s.")
    print(f"The cheapest cascade within noise of the best asks {', '.join(chosen.members)}.")
    interval = f"{estimate.low:.1%} to {estimate.high:.1%}"
    print(f"estimate: {estimate.accuracy:.1%} ({interval}), at {chosen.expected_cost:.3g} s a decision")
    print(f"served:   {accuracy:.1%} on {len(right)} new rows, at {seconds:.3g} s a decision")
    assert not any(decision.failed or decision.problems for decision in decisions), "a reply was amiss"
    assert abs(chosen.ensemble.evaluate(log).accuracy - accuracy) < 1e-12, "the log gives other decisions"


def check_labelling(folder: Path, work: Path) -> None:
    """A promise of 1 then asks the reference about the other rows, which tells the real agreement."""
    data = folder / "data/reviews/data.csv"
    for reference in ("distilbert", "smollm2-360m"):
        out = work / f"labels-{reference}"
        command("label", CONFIG, data, "--out", out, "--reference", reference, "--promise", PROMISE)
        ours, whole = (
            votesack.label(CONFIG, data, out, reference=reference, promise=own) for own in (PROMISE, 1)
        )
        agreement = sum(map(eq, ours.labels, whole.labels)) / len(whole.labels)
        print(
            f"{agreement:.1%} agree, for {ours.cost:.1f} s, where {reference} alone took {whole.cost:.1f} s."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--llama-server", type=Path, default="llama-server")
    parser.add_argument("--work", type=Path, default="out/real-models")
    parser.add_argument("--only-labelling", action="store_true")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    chatting = {
        name: own
        for name, own in tomllib.loads(CONFIG.read_text())["members"].items()
        if own["kind"] == "openai"
    }
    with ExitStack() as servers:
        for member in chatting.values():
            if not (model := given.work / f"{member['model']}.gguf").exists():
                convert = [given.folder / "tools/to_gguf.py", f"HuggingFaceTB/{member['model']}", model]
                subprocess.run([sys.executable, *convert], check=True)
            servers.enter_context(llama_server(given.llama_server, model, urlsplit(member["base_url"]).port))
        if not given.only_labelling:
            check_a_router(given.work, chatting)
            check(given.folder, given.work)
        check_labelling(given.folder, given.work)
