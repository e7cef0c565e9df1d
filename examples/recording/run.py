"""From a file of prompts to a working cascade, offline: record, choose, serve, and lose a member."""

import csv
import tempfile
import threading
from pathlib import Path

from mock_server import MockServer, write_reviews

import votesack

CONFIG = Path(__file__).with_name("models.toml")


def main(server: MockServer, folder: Path) -> None:
    # The mock took any free port.
    address = f"http://127.0.0.1:{server.server_port}/v1"
    overrides = [f"members.{name}.base_url={address}" for name in ("small", "large")]
    write_reviews(folder / "reviews.csv", 600, seed=0)
    write_reviews(folder / "new.csv", 1000, seed=1)

    pool = votesack.record(CONFIG, folder / "reviews.csv", folder / "pool", overrides=overrides)
    for name, accuracy, cost in zip(pool.names, pool.accuracy, pool.cost, strict=True):
        print(f"{name}: {accuracy:.1%} right, at {cost:.2g} a call")

    result = votesack.select(pool, mean_budget=pool.cost.max() / 3)
    print(f"\nEstimate: {result.estimate.accuracy:.1%} right, at {result.expected_cost:.2g} a decision")

    log = folder / "decisions.jsonl"
    with (folder / "new.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    with votesack.connect(result.ensemble, CONFIG, log=log, overrides=overrides) as served:
        decisions = [served.decide(row) for row in rows]
        found = result.ensemble.evaluate(log)
        print(f"Served:   {found.accuracy:.1%} right, at {found.mean_cost:.2g} a decision\n")

        server.down.add("small")
        row = next(row for row, decision in zip(rows, decisions, strict=True) if "small" in decision.asked)
        print(row["prompt"], served.decide(row))


if __name__ == "__main__":
    with MockServer(port=0) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        main(server, Path(folder))
        server.shutdown()
