"""The README's story with the real commands, offline: record, see the frontier, serve, and what it saved.

The models and the reviews are made up, so the saving shows the method, and not what yours will be.
"""

import csv
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from mock_server import PORT, REVIEWS, MockServer, write_reviews

import votesack

HERE = Path(__file__).parent
NEW_REVIEWS = 1000


def start(command: str, folder: Path, stderr: int | None = None) -> subprocess.Popen[str]:
    print(f"\n$ votesack {command}", flush=True)
    arguments = [sys.executable, "-m", "votesack", *command.split()]
    return subprocess.Popen(arguments, cwd=folder, stderr=stderr, text=True)


def run(command: str, folder: Path) -> None:
    if code := start(command, folder).wait():
        sys.exit(code)


def send_new_reviews(base_url: str, folder: Path) -> None:
    """As an application would. The truth goes along only for the log."""
    write_reviews(folder / "new.csv", NEW_REVIEWS, seed=1)
    opener = build_opener(ProxyHandler({}))
    with (folder / "new.csv").open(encoding="utf-8", newline="") as stream:
        for row in csv.DictReader(stream):
            body = {
                "messages": [{"role": "user", "content": row["prompt"]}],
                "metadata": {"truth": row["truth"]},
            }
            opener.open(Request(f"{base_url}/chat/completions", json.dumps(body).encode())).close()
    print(f"Sent it {NEW_REVIEWS:,} new reviews.")


def main(folder: Path, port: int) -> None:
    # The mock took any free port.
    (folder / "models.toml").write_text((HERE / "models.toml").read_text().replace(f":{PORT}", f":{port}"))
    shutil.copy(HERE / "my_models.py", folder)
    write_reviews(folder / "reviews.csv", REVIEWS, seed=0)
    (folder / "calls.jsonl").unlink(missing_ok=True)

    run("record models.toml reviews.csv --out pool", folder)
    # With time to spare, so that a busy machine finds the same cascades.
    frontier = "frontier pool/members.csv --votes pool/votes.csv --cascade --time-limit 600"
    run(f"{frontier} --plot frontier.png", folder)
    run(f"{frontier} --target large --out ensemble.json", folder)
    with start(
        "serve ensemble.json models.toml --log calls.jsonl --port 0", folder, subprocess.PIPE
    ) as gateway:
        try:
            print(said := gateway.stderr.readline().strip())
            send_new_reviews(said.split()[-1], folder)
        finally:
            gateway.terminate()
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
