"""Which runs are one member, what each costs, and the inputs that come along."""

import gc
import json
from dataclasses import replace

import polars as pl
import pytest

import votesack
from logs import (
    accuracies,
    generated,
    inspect_log,
    lm_eval_log,
    per_token,
    picked,
    promptfoo_log,
    promptfoo_result,
    refused,
    said,
    sample,
    write,
)
from votesack.io.logs.files import DiskFile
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
    ]
    inspect_log(tmp_path / "m", [sample("x", "x", "C", events=events)])
    assert (
        votesack.collect(tmp_path).cost.tolist()
        == votesack.collect(tmp_path, per_token("m")).cost.tolist()
        == [7]
    )
    helped = sample("x", "x", "C", events=[*events, call(400, model="helper")])
    inspect_log(tmp_path / "m", [helped])
    assert votesack.collect(tmp_path).cost.tolist() == [407]
    with pytest.raises(votesack.VotesackError, match="those of several models"):
        votesack.collect(tmp_path, per_token("m"))


def test_without_events_a_model_that_graded_itself_pays_for_its_output(tmp_path):
    graded = sample("x", "x", "C", scorer="model_graded_qa", model_usage={"m": usage(90, 9, 99)})
    inspect_log(tmp_path / "m", [graded | {"output": {"completion": "x", "usage": usage(8, 1, 9)}}])
    assert votesack.collect(tmp_path, per_token("m")).cost.tolist() == [9]


def test_a_reader_of_the_release_still_runs(tmp_path):
    class Pipes(votesack.plugin.Reader):
        kind: str = "pipes"

        def claims(self, file):
            return file.suffix == ".txt"

        def read(self, file):
            for line in file.path.read_text().splitlines():
                member, example, label, truth = line.split("|")
                answer = votesack.Answer(probabilities={label: 0.8})
                yield votesack.plugin.Entry(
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


def test_a_command_whose_tasks_have_their_own_shots_is_one_member(tmp_path):
    for folder, shots in {"usual": (5, 25), "zero": (0, 0)}.items():
        configs = {task: {"num_fewshot": own} for task, own in zip("tu", shots, strict=True)}
        for task in "tu":
            lm_eval_log(tmp_path / folder, [RIGHT], task, model_name="m", configs=configs)
    assert votesack.collect(tmp_path).names == ("m (num_fewshot=25+5)", "m (num_fewshot=0)")


def test_tasks_may_be_prompts(tmp_path):
    lm_eval_log(tmp_path / "m", [WRONG], "plain")
    lm_eval_log(tmp_path / "m", [RIGHT], "cot")
    assert said(votesack.collect(tmp_path), "1 questions recur in another task")
    pool = votesack.collect(tmp_path, reader={"kind": "lm-eval", "tasks_are_prompts": True})
    assert accuracies(pool) == {"m (task=cot)": 1, "m (task=plain)": 0}
    for task in ("plain", "cot"):
        inspect_log(tmp_path / task, [sample("x", "x", "C", input=task)], model="m", task=task)
    assert (
        votesack.collect(tmp_path, reader={"kind": "inspect", "tasks_are_prompts": True}).names == pool.names
    )


@pytest.mark.parametrize("setting", ["add_bos_token=True", "kv_cache_dtype=fp8"])
def test_a_setting_that_sounds_idle_may_make_a_member(setting, tmp_path):
    assert len(votesack.collect(two_runs(tmp_path, arguments(""), arguments(setting)))) == 2


def test_a_token_in_an_early_files_name_is_no_part_of_the_members(tmp_path):
    (tmp_path / "pretrained__m,token__hf_secret,dtype__half_t.jsonl").write_text(
        json.dumps([{"doc_id": 0, **RIGHT}])
    )
    assert votesack.collect(tmp_path).names == ("pretrained__m,dtype__half_t",)


def test_a_named_member_keeps_its_models_price(tmp_path):
    two_runs(tmp_path, {}, {})
    assert votesack.collect(tmp_path, {"m": 3}, names={tmp_path / "two": "hot"}).cost.tolist() == [3, 3]


def test_a_metric_is_taken_where_a_task_has_it(tmp_path):
    lm_eval_log(tmp_path, [generated("x", "y", 0) | {"metrics": ["exact_match", "f1"], "f1": 0.5}], "t")
    lm_eval_log(tmp_path, [RIGHT], "u")
    assert votesack.collect(tmp_path, reader={"kind": "lm-eval", "metric": "f1"}).accuracy.tolist() == [0.75]
    with refused("no metric 'f2'; the logs have 'exact_match', 'f1'"):
        votesack.collect(tmp_path, reader={"kind": "lm-eval", "metric": "f2"})


def test_tasks_that_number_their_examples_anew_are_kept_apart_across_files(tmp_path):
    header = "id,model,task,answer,truth\n"
    write(tmp_path, s_csv=f"{header}1,a,s,x,x\n1,b,s,x,x\n", t_csv=f"{header}1,a,t,x,y\n1,b,t,y,y\n")
    assert accuracies(votesack.collect(tmp_path)) == {"a": 0.5, "b": 1}


def test_a_category_that_is_the_truth_is_no_input(tmp_path):
    lm_eval_log(tmp_path, [RIGHT | {"doc": {"category": "X"}}])
    with refused("the pool was read without 'category'"):
        votesack.read_pool(votesack.collect(tmp_path), inputs=["category"])


def test_joins_that_look_wrong_are_noted(tmp_path):
    rows = "id,answer\n" + "".join(f"q{n},{n % 2}\n" for n in range(20))
    pool = votesack.collect(write(tmp_path, a_csv=rows, b_csv=rows, truth_csv="id,truth\nrequest-0,0\n"))
    assert said(pool, "it starts with 'request-0', and they with 'q0'")
    assert said(pool, "All members give the same answer")


def test_an_annotator_is_a_member_only_where_examples_have_several(tmp_path):
    assert votesack.collect(write(tmp_path, m_csv="id,truth,answer,annotator\n1,x,x,a\n2,y,x,b\n")).names == (
        "m",
    )
    assert votesack.collect(write(tmp_path, m_csv="id,annotator,label\n1,a,x\n1,b,x\n")).names == ("a", "b")


def test_parquets_messages_are_a_prompt(tmp_path):
    messages = [{"role": "user", "content": "Why?"}]
    pl.DataFrame({"id": [1], "input": [messages], "answer": ["x"]}).write_parquet(tmp_path / "a.parquet")
    pool = votesack.read_pool(votesack.collect(tmp_path), inputs=["prompt"])
    assert pool.inputs.columns["prompt"].tolist() == ["Why?"]


def test_lm_evals_entries_have_the_doc_and_the_truth_that_the_verdicts_show(tmp_path):
    lm_eval_log(tmp_path / "a", [picked("1", "123", [0, -1, -1], acc=1) | {"doc": {"q": {"a": 1, "b": 2}}}])
    lm_eval_log(tmp_path / "b", [picked("1", "123", [0, -1, -1], acc=1) | {"doc": {"q": {"b": 2, "a": 1}}}])
    (entry,) = LmEval().read(DiskFile(next(tmp_path.glob("a/*"))))
    assert (entry.truth, entry.correct, entry.question) == ("1", True, {"q": {"a": 1, "b": 2}})
    assert accuracies(votesack.collect(tmp_path)) == {"a": 1, "b": 1}
