"""Runs the benchmarks, beside the peers of the extra `bench`. docs/performance.md has the figures."""

import argparse
import importlib
import os
import platform
import re
from functools import partial
from pathlib import Path

import answers
import beside
import cascades
import claims
import collecting
import crowds
import entropy
import few_rows
import gateway
import heldout
import interfaces
import labelling
import overspending
import production
import recording
import requirements
import routing
import scale
import soft
import speed
import streams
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
    "agreement": answers.agreement,
    "samples": answers.samples,
    "label": labelling.beside_bargain,
    "streams": streams.learning,
    "stream-claims": streams.broken_promises,
    "pacing": streams.pacing,
    "promises": production.promises,
    "recall": requirements.recall,
    "requirement-time": requirements.time_added,
    "no-truth": crowds.no_truth,
    "sparse": crowds.sparse_crowds,
    "peers": whole_job.beside_peers,
    "voting": voting.main,
}
# `entropy` runs first, since it reports this process's peak memory.
WITHOUT_DATA = {
    "entropy": entropy.main,
    "claims": claims.main,
    "label-claims": labelling.broken_promises,
    "overspending": overspending.main,
    "few-rows": few_rows.main,
    "known-laws": cascades.generated,
    "interfaces": interfaces.main,
    "scale": scale.main,
    "default": whole_job.default,
    "many-prompts": routing.generated,
    "json": answers.json_speed,
    "crowd": crowds.large_crowd,
    "serving": production.serving,
    "collect": collecting.main,
    "record": recording.main,
    "instant": recording.instant,
    "gateway": gateway.beside_litellm,
    "gateway-learning": gateway.learning,
    "gateway-latency": requirements.in_the_gateway,
    "soak": gateway.soak,
}


def machine() -> str:
    facts = Path("/proc/cpuinfo")
    processor = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    hardware = (
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores, {gigabytes:.0f} GB"
    )
    return f"{hardware}; Python {platform.python_version()}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="holds data/ and reference/")
    parser.add_argument("--only", nargs="+", choices=[*WITH_DATA, *WITHOUT_DATA])
    parser.add_argument("--no-peers", action="store_true", help="run our own side alone")
    parser.add_argument(
        "--quick", action="store_true", help="a short pass without peers, to see that it runs"
    )
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="only compare with another checkout")
    given = parser.parse_args()
    if not given.folder and (given.beside or set(given.only or ()) & set(WITH_DATA)):
        parser.error("these benchmarks need the folder")
    if given.beside:
        print(machine())
        beside.main(given.folder, given.beside, quick=given.quick)
        parser.exit()
    has_peers = not (given.quick or given.no_peers)
    peers = importlib.import_module("peers") if has_peers and given.folder else None
    WITHOUT_DATA["gateway"] = partial(gateway.beside_litellm, has_peers=has_peers)
    print(machine())
    # No part should time the compiler. It runs in another process, to stay out of this one's peak memory.
    scale.timed("warm")
    for name in given.only or [*WITHOUT_DATA, *(WITH_DATA if given.folder else ())]:
        print(f"\n## {name}", flush=True)
        if name in WITHOUT_DATA:
            WITHOUT_DATA[name](quick=given.quick)
        else:
            WITH_DATA[name](given.folder, peers, quick=given.quick)
