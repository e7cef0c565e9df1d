"""Small logs in the tools' own layouts, and ways to look at the pool that they give."""

import json

import pytest

import votesack

DATE = "2026-01-01T00-00-00.1"


def accuracies(pool):
    return pytest.approx(dict(zip(pool.names, pool.accuracy.tolist(), strict=True)))


def truths(pool):
    return [pool.votes.labels[code] for code in pool.votes.truth]


def answers(pool, name):
    return [
        pool.votes.labels[code] if code >= 0 else None for code in pool.votes.codes[pool.names.index(name)]
    ]


def said(pool, words):
    return any(words in note for note in pool.notes)


def refused(words):
    return pytest.raises(votesack.VotesackError, match=words)


def write(folder, **files):
    """`a_csv="…"` writes a.csv."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return folder


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def per_token(*names, **more):
    """Prices under which a call costs as much as it has tokens."""
    prices = {"input_per_token": 1, "output_per_token": 1, **more}
    return {"name": list(names), **{title: [price] * len(names) for title, price in prices.items()}}


def generated(target, answer, score, *, reply=None, metric="exact_match", **generation):
    """A record of lm-eval."""
    return {
        "target": target,
        "arguments": {"gen_args_0": {"arg_0": "Well?", "arg_1": generation}},
        "resps": [[answer if reply is None else reply]],
        "filtered_resps": [answer],
        "metrics": [metric],
        metric: score,
    }


def picked(target, choices, likelihoods, **metrics):
    return {
        "target": target,
        "arguments": {
            f"gen_args_{n}": {"arg_0": "Well?", "arg_1": f" {own}"} for n, own in enumerate(choices)
        },
        "filtered_resps": [[str(likelihood), "False"] for likelihood in likelihoods],
        "metrics": list(metrics),
        **metrics,
    }


def lm_eval_log(folder, records, task="t", **results):
    folder.mkdir(parents=True, exist_ok=True)
    rows = ({"doc_id": n, "doc": {"q": n}, "filter": "none", **record} for n, record in enumerate(records))
    (folder / f"samples_{task}_{DATE}.jsonl").write_text(json_lines(rows))
    if results:
        (folder / f"results_{DATE}.json").write_text(json.dumps({"results": {}, "configs": {}, **results}))


def sample(target, reply, value, answer=None, *, scorer="judge", **more):
    """Of Inspect."""
    scores = {scorer: {"value": value, "answer": answer}}
    return {"target": target, "output": {"completion": reply}, "scores": scores, **more}


def inspect_log(path, samples, *, plan=None, **run):
    rows = [{"id": n, "epoch": 1, "input": f"q{n}", **own} for n, own in enumerate(samples)]
    header = {"status": "success", "eval": {"model": path.stem, "task": "t", **run}, "plan": plan}
    path.with_suffix(".json").write_text(json.dumps({**header, "samples": rows}))


def promptfoo_result(test, output, success, checks, *, provider="a", column=0, **more):
    return {
        "provider": {"id": provider},
        "promptIdx": column,
        "testIdx": test,
        "success": success,
        "testCase": {"vars": {"q": test}, "assert": checks},
        "response": {"output": output},
        **more,
    }


def promptfoo_log(path, results, **config):
    path.write_text(json.dumps({"results": {"version": 3, "results": results}, "config": config}))
    return path
