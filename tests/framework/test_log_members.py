"""Which runs are one member, what each costs, and the inputs that come along."""

import gc
import json
from dataclasses import replace

import pytest

import votesack
from logs import (
    accuracies,
    generated,
    inspect_log,
    lm_eval_log,
    per_token,
    promptfoo_log,
    promptfoo_result,
    refused,
    said,
    sample,
    write,
)
from votesack_plugins.readers import LmEval

RIGHT, WRONG = generated("x", "x", 1), generated("x", "y", 0)


def two_runs(folder, first, second):
    lm_eval_log(folder / "one", [RIGHT], **{"model_name": "m", **first})
    lm_eval_log(folder / "two", [WRONG], **{"model_name": "m", **second})
    return folder


def arguments(text):
    return {"config": {"model_args": f"pretrained=m,{text}"}}


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        (
            arguments("revision=a,device=0"),
            arguments("revision=b,device=1"),
            ["m (revision=a)", "m (revision=b)"],
        ),
        ({}, {"config": {"gen_kwargs": "do_sample=True,temperature=0.7"}}, ["m", "m (temperature=0.7)"]),
        (
            {"configs": {"t": {"num_fewshot": 0}}},
            {"configs": {"t": {"num_fewshot": 5}}},
            ["m (num_fewshot=0)", "m (num_fewshot=5)"],
        ),
        ({}, {"system_instruction": "Think, then answer."}, ["m", "m (system_instruction=#9664ab)"]),
    ],
)
def test_runs_are_named_by_what_differs_and_priced_by_their_model(first, second, names, tmp_path):
    pool = votesack.collect(two_runs(tmp_path, first, second), {"m": 3, names[0]: 3})
    assert (pool.names, pool.accuracy.tolist(), pool.cost.tolist()) == (tuple(names), [1, 0], [3, 3])


def test_a_credential_tells_no_runs_apart_and_is_never_shown(tmp_path):
    with refused("answers 't/0' twice.*separate members with `names`"):
        votesack.collect(two_runs(tmp_path, arguments("api_key=a,token=c"), arguments("api_key=b,token=d")))
    two_runs(tmp_path, arguments("base_url=http://me:pw@one"), arguments("base_url=http://me:pw@two"))
    pool = votesack.collect(tmp_path)
    assert len(pool) == 2
    assert not said(pool, "pw@")


def test_settings_that_differ_only_between_tasks_make_no_members(tmp_path):
    for revision in "ab":
        configs = {"t": {"num_fewshot": 0}, "u": {"num_fewshot": 5}}
        for task, temperature in (("t", 0), ("u", 1)):
            record = generated("x", "x", 1, temperature=temperature)
            lm_eval_log(
                tmp_path / revision, [record], task, configs=configs, **arguments(f"revision={revision}")
            )
    pool = votesack.collect(tmp_path)
    assert (pool.names, pool.examples) == (("m (revision=a)", "m (revision=b)"), 2)
    assert said(pool, "with the temperature '0', '1'")


def test_inspects_efforts_are_members(tmp_path):
    for effort in ("low", "high"):
        plan = {"config": {"reasoning_effort": effort, "max_connections": len(effort)}}
        inspect_log(tmp_path / effort, [sample("x", "x", "C")], model="m", plan=plan)
    assert votesack.collect(tmp_path).names == ("m (reasoning_effort=high)", "m (reasoning_effort=low)")


def test_a_tables_temperatures_are_members_with_their_own_figures(tmp_path):
    rows = "1,m,0,x,x,0.9,5,1\n1,m,0.7,y,x,0.2,6,2\n"
    write(tmp_path, t_csv=f"id,model,temperature,answer,truth,confidence,input_tokens,output_tokens\n{rows}")
    pool = votesack.collect(tmp_path, per_token("m"))
    assert accuracies(pool) == {"m (temperature=0)": 1, "m (temperature=0.7)": 0}
    assert (pool.cost.tolist(), pool.answers(1).confidence.tolist()) == ([6, 8], [0.2])


def test_promptfoos_numbered_members_are_explained_and_files_differ_by_prompt(tmp_path):
    results = [promptfoo_result(0, "x", True, [], column=column) for column in (0, 1)]
    providers = [{"id": "a", "config": {"temperature": heat, "apiKey": f"sk-{heat}"}} for heat in (0, 1)]
    pool = votesack.collect(promptfoo_log(tmp_path / "r.json", results, providers=providers))
    assert said(pool, "'a #1' temperature=0; 'a #2' temperature=1.")
    for label in ("r", "terse"):
        promptfoo_log(
            tmp_path / f"{label}.json", [promptfoo_result(0, "x", True, [], prompt={"label": label})]
        )
    assert votesack.collect(tmp_path).names == ("a (prompt=r)", "a (prompt=terse)")


def test_the_user_names_a_folder_or_a_file(cli, tmp_path):
    logs = two_runs(tmp_path / "a=b", arguments("revision=a"), {})
    (file,) = logs.glob("two/samples*")
    assert (
        cli("collect", logs, "--out", tmp_path, "--names", f"{logs}=t=0", "--names", f"{file}=hot").code == 0
    )
    assert accuracies(votesack.read_pool(tmp_path / "members.csv")) == {"t=0": 1, "hot": 0}
    with refused("no answers were read from 'elsewhere'"):
        votesack.collect(logs, names={"elsewhere": "x"})
    with refused("it holds 'a', 'b', so `names` cannot"):
        votesack.collect(write(tmp_path / "wide", w_csv="truth,a,b\nx,x,x\n"), names={tmp_path / "wide": "x"})


def test_groups_and_tags_select_their_tasks(tmp_path):
    groups = {"all": ["quiz", "c"], "quiz": ["a", "b"]}
    for task in "abcd":
        lm_eval_log(tmp_path, [RIGHT], task, group_subtasks=groups, configs={"d": {"tag": "maths"}})
    for wanted, examples in {"quiz": 2, "all": 3, "maths": 1, "quiz, d": 3}.items():
        assert votesack.collect(tmp_path, reader={"kind": "lm-eval", "task": wanted}).examples == examples
    with refused("no task 'quizz'; the logs have 'a', 'all', 'b', 'c', 'd', 'maths', 'quiz'"):
        votesack.collect(tmp_path, reader={"kind": "lm-eval", "task": "a,quizz"})


def test_inputs_are_carried_but_used_only_when_named(tmp_path):
    header = "id,task,subject,prompt,answer,truth\n"
    write(tmp_path, a_csv=f"{header}1,t,law,Be brief. Why?,x,x\n1,u,art,=How?,x,y\n")
    write(tmp_path, b_csv=f"{header}1,t,law,Why?,x,x\n1,u,art,=How?,y,y\n")
    pool = votesack.collect(tmp_path, out=tmp_path / "pool")
    assert not votesack.select(pool, estimate=False).ensemble.inputs
    expected = {"task": ["t", "u"], "category": ["law", "art"], "prompt": ["Why?", "=How?"]}
    for tables in ([pool], [tmp_path / "pool/members.csv", tmp_path / "pool/votes.csv"]):
        columns = votesack.read_pool(*tables, inputs=list(expected)).inputs.columns
        assert {name: column.tolist() for name, column in columns.items()} == expected


def test_the_prompt_of_a_chat_is_the_users_last_message(tmp_path):
    question = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    chat = json.dumps([{"role": "system", "content": "Hi"}, question])
    lm_eval_log(tmp_path, [RIGHT | {"arguments": {"gen_args_0": {"arg_0": [chat], "arg_1": {}}}}])
    pool = votesack.read_pool(votesack.collect(tmp_path), inputs=["prompt"])
    assert pool.inputs.columns["prompt"].tolist() == ["Why?"]


def usage(read, written, total, **more):
    return {"input_tokens": read, "output_tokens": written, "total_tokens": total, **more}


@pytest.mark.parametrize(
    ("counted", "cost"),
    [
        (usage(100, 30, 130, reasoning_tokens=20), 400),
        (usage(100, 10, 130, reasoning_tokens=20), 400),
        (usage(100, 30, 150, reasoning_tokens=20), 600),
        (usage(100, 30, 130, input_tokens_cache_read=40), 380),
        (usage(60, 30, 130, input_tokens_cache_read=40), 380),
        (usage(60, 30, 0, input_tokens_cache_read=40), 380),
        (usage(50, 30, 130, input_tokens_cache_read=40, input_tokens_cache_write=10), 380),
        (usage(100, 10, 130, input_tokens_cache_read=40, reasoning_tokens=20), 380),
    ],
)
def test_each_token_counts_once_at_its_own_price(counted, cost, tmp_path):
    inspect_log(tmp_path / "m", [sample("x", "x", "C", model_usage={"m": counted})])
    prices = per_token("m", output_per_token=10, cached_input_per_token=0.5)
    assert votesack.collect(tmp_path, prices).cost.tolist() == [cost]


def test_promptfoo_and_tables_count_tokens_alike(tmp_path):
    details = {"reasoning": 20, "cacheReadInputTokens": 40}
    response = {
        "output": "x",
        "tokenUsage": {"prompt": 100, "completion": 10, "total": 130, "completionDetails": details},
    }
    log = promptfoo_log(tmp_path / "r.json", [promptfoo_result(0, "x", True, [], response=response)])
    write(
        tmp_path,
        a_csv="id,answer,input_tokens,output_tokens,cached_tokens,reasoning_tokens\n1,x,100,10,40,20\n",
    )
    prices = per_token("a", output_per_token=10, cached_input_per_token=0.5)
    assert [votesack.collect(path, prices).cost[0] for path in (log, tmp_path / "a.csv")] == [380, 380]


def test_all_of_an_agents_calls_count_but_not_its_graders(tmp_path):
    def call(tokens, **more):
        return {
            "event": "model",
            "model": "m",
            "output": {"usage": usage(tokens, 0, tokens, total_cost=tokens)},
            **more,
        }

    events = [
        call(1),
        {"event": "tool", "events": [call(2)]},
        {"event": "span_begin", "id": "s", "type": "scorer"},
        {"event": "span_begin", "id": "inner", "parent_id": "s"},
        call(100, span_id="inner"),
        call(200, role="grader"),
        call(4),
        call(400, model="helper"),
    ]
    inspect_log(tmp_path / "m", [sample("x", "x", "C", events=events)])
    assert (
        votesack.collect(tmp_path).cost.tolist()
        == votesack.collect(tmp_path, per_token("m")).cost.tolist()
        == [7]
    )
    assert said(votesack.collect(tmp_path), "also calls 'helper'")


def test_without_events_a_model_that_graded_itself_pays_for_its_output(tmp_path):
    graded = sample("x", "x", "C", scorer="model_graded_qa", model_usage={"m": usage(90, 9, 99)})
    inspect_log(tmp_path / "m", [graded | {"output": {"completion": "x", "usage": usage(8, 1, 9)}}])
    assert votesack.collect(tmp_path, per_token("m")).cost.tolist() == [9]


def test_a_reader_of_the_release_still_runs(tmp_path):
    class Pipes(votesack.Reader):
        kind: str = "pipes"

        def claims(self, file):
            return file.suffix == ".txt"

        def read(self, file):
            for line in file.path.read_text().splitlines():
                member, example, label, truth = line.split("|")
                answer = votesack.Answer(probabilities={label: 0.8})
                yield votesack.Entry(
                    member, example, answer, truth, [example], label == truth, 0, (3, 4), False
                )

    write(tmp_path, log_txt="a|1|x|x\nb|1|y|x\na|2|y|y\nb|2|y|y\n")
    pool = votesack.collect(tmp_path, per_token("a", "b"), reader=Pipes())
    assert (accuracies(pool), pool.cost.tolist()) == ({"a": 1, "b": 0.5}, [7, 7])
    assert pool.votes
    assert gc.isenabled()


def test_a_subclass_that_edits_a_built_in_readers_entries_is_heeded(tmp_path):
    class Shouting(LmEval):
        def read(self, file):
            for entry in super().read(file):
                yield replace(entry, member=entry.member.upper())

    two_runs(tmp_path, arguments("revision=a"), arguments("revision=b"))
    assert accuracies(votesack.collect(tmp_path, reader=Shouting())) == {
        "M (revision=a)": 1,
        "M (revision=b)": 0,
    }
