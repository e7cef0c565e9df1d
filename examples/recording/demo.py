"""What `make demo` runs, offline: a gateway that learns, and then recording, choosing and serving a cascade.

The models and the reviews are made up, so the saving shows the method, and not what yours will be.
"""

import csv
import json
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from mock_server import PORT, REVIEWS, MockServer, write_reviews

import votesack

HERE = Path(__file__).parent
NEW_REVIEWS, BATCHES = 1000, 4


def start(command: str, folder: Path, stderr: int | None = None) -> subprocess.Popen[str]:
    print(f"\n$ votesack {command}", flush=True)
    arguments = [sys.executable, "-m", "votesack", *command.split()]
    return subprocess.Popen(arguments, cwd=folder, stderr=stderr, text=True)


def run(command: str, folder: Path) -> None:
    if code := start(command, folder).wait():
        sys.exit(code)


@contextmanager
def serving(arguments: str, folder: Path) -> Iterator[str]:
    """Gives the gateway's base URL."""
    with start(f"serve {arguments} --port 0", folder, subprocess.PIPE) as gateway:
        try:
            print(said := gateway.stderr.readline().strip())
            yield said.split()[-1]
        finally:
            gateway.terminate()
            gateway.communicate()


def send_new_reviews(base_url: str, folder: Path, seed: int, *, with_truths: bool) -> None:
    """As an application would. A truth goes along only for the log."""
    write_reviews(folder / "new.csv", NEW_REVIEWS, seed)
    opener = build_opener(ProxyHandler({}))
    with (folder / "new.csv").open(encoding="utf-8", newline="") as stream:
        for row in csv.DictReader(stream):
            body = {
                "messages": [{"role": "user", "content": row["prompt"]}],
                "metadata": {"truth": row["truth"]} if with_truths else {},
            }
            opener.open(Request(f"{base_url}/chat/completions", json.dumps(body).encode())).close()


def learn(folder: Path) -> None:
    """No recording, and no truths."""
    shutil.rmtree(folder / "learned", ignore_errors=True)
    with serving("models.toml --reference large --promise 0.9 --out learned", folder) as base_url:
        paid = alone = 0.0
        for batch in range(1, BATCHES + 1):
            send_new_reviews(base_url, folder, seed=1 + batch, with_truths=False)
            so_far = votesack.status(folder / "learned")
            share = (so_far.cost - paid) / (so_far.reference_cost - alone)
            print(
                f"Requests up to {batch * NEW_REVIEWS:,} cost {share:.0%} of what large would, with audits."
            )
            paid, alone = so_far.cost, so_far.reference_cost
    run("status learned", folder)


def main(folder: Path, port: int) -> None:
    # The mock took any free port.
    (folder / "models.toml").write_text((HERE / "models.toml").read_text().replace(f":{PORT}", f":{port}"))
    shutil.copy(HERE / "my_models.py", folder)
    learn(folder)

    write_reviews(folder / "reviews.csv", REVIEWS, seed=0)
    (folder / "calls.jsonl").unlink(missing_ok=True)

    run("record models.toml reviews.csv --out pool", folder)
    # With time to spare, so that a busy machine finds the same cascades.
    frontier = "frontier pool/members.csv --votes pool/votes.csv --cascade --time-limit 600"
    run(f"{frontier} --plot frontier.png", folder)
    run(f"{frontier} --target large --out ensemble.json", folder)
    with serving("ensemble.json models.toml --log calls.jsonl", folder) as base_url:
        send_new_reviews(base_url, folder, seed=1, with_truths=True)
        print(f"Sent it {NEW_REVIEWS:,} new reviews.")
    run("evaluate ensemble.json calls.jsonl", folder)

    pool = votesack.read_pool(folder / "pool/members.csv", folder / "pool/votes.csv")
    served = votesack.load(folder / "ensemble.json").evaluate(folder / "calls.jsonl")
    (large,) = pool.positions(["large"])
    share = served.mean_cost / pool.cost[large]
    print(
        f"\nIt got {served.accuracy:.1%} of the new reviews right, at {share:.0%} of the cost of large, "
        f"which got {pool.accuracy[large]:.1%} of the recorded ones."
    )
    print(f"The files and the plot are in {folder}")


if __name__ == "__main__":
    out = Path(sys.argv[1] if len(sys.argv) > 1 else "out/demo")
    out.mkdir(parents=True, exist_ok=True)
    with MockServer(port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        main(out, server.server_port)
        server.shutdown()
