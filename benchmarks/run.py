"""Runs the benchmarks, beside the peers of the extra `bench`. docs/performance.md has the figures."""

import argparse
import importlib
from pathlib import Path

import cascades
import claims
import collecting
import crowds
import entropy
import few_rows
import heldout
import production
import recording
import routing
import scale
import soft
import speed
import voting
import whole_job

WITH_DATA = {
    "independent": speed.independent,
    "scoring": speed.scoring,
    "measured": speed.measured,
    "heldout": heldout.main,
    "soft": soft.main,
    "cascades": cascades.main,
    "routing": routing.main,
    "promises": production.promises,
    "no-truth": crowds.no_truth,
    "peers": whole_job.beside_peers,
    "voting": voting.main,
}
# `entropy` runs first, since it reports this process's peak memory.
WITHOUT_DATA = {
    "entropy": entropy.main,
    "scale": scale.main,
    "default": whole_job.default,
    "known-laws": cascades.generated,
    "many-prompts": routing.generated,
    "few-rows": few_rows.main,
    "crowd": crowds.large_crowd,
    "serving": production.serving,
    "collect": collecting.main,
    "record": recording.main,
    "claims": claims.main,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds data/ and reference/")
    parser.add_argument("--only", nargs="+", choices=[*WITH_DATA, *WITHOUT_DATA])
    parser.add_argument("--no-peers", action="store_true", help="run our own side alone")
    parser.add_argument(
        "--quick", action="store_true", help="a short pass without peers, to see that it runs"
    )
    given = parser.parse_args()
    if not given.folder and set(given.only or ()) & set(WITH_DATA):
        parser.error("these benchmarks need the folder")
    peers = None if given.quick or given.no_peers or not given.folder else importlib.import_module("peers")
    for name in given.only or [*WITHOUT_DATA, *(WITH_DATA if given.folder else ())]:
        print(f"\n## {name}", flush=True)
        if name in WITHOUT_DATA:
            WITHOUT_DATA[name](quick=given.quick)
        else:
            WITH_DATA[name](given.folder, peers, quick=given.quick)
