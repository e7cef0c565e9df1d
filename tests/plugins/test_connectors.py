"""The built-in connectors: labels and probabilities in a reply, its cost, and the user's functions."""

import asyncio
import importlib
import math
import sys
from pathlib import Path
from types import ModuleType
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import votesack
from chat import LABELS, completion, reviews, token
from votesack import plugin, testing
from votesack_plugins.answers.labels import find_label
from votesack_plugins.connectors import OpenAI, Python

LETTERS, STARS = list("ABCD"), ["1", "2", "5", "10"]
GRADES = ["very good", "very bad", "good", "bad"]


class TestOpenAI(testing.ConnectorContract):
    @pytest.fixture
    def connector(self, server):
        return OpenAI(**server.member("small", params={"max_tokens": 4}))


class TestPython(testing.ConnectorContract):
    @pytest.fixture(params=["plain", "awaited"])
    def connector(self, request, functions):
        functions("""
            import asyncio
            def plain(row): return len(row["prompt"])
            async def awaited(row): return await asyncio.sleep(0.001, row["prompt"])
        """)
        return Python(function=f"my_functions:{request.param}")


class Flawed(plugin.Connector):
    kind: Literal["flawed"] = "flawed"
    flaw: str

    def bind(self, folder):
        return FlawedClient(self)


class FlawedClient(plugin.Client):
    model = "flawed"

    def __init__(self, connector):
        self.flaw, self.price, self.last = connector.flaw, connector.cost, "none yet"

    def key(self, request):
        return {"blind": "always", "priced": [request.messages, self.price]}.get(self.flaw, request.messages)

    async def call(self, request):
        try:
            await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            if self.flaw != "deaf":
                raise
        self.last = "yes"
        return plugin.Reply("yes", plugin.Tokens(10, 10))

    def answer(self, request, reply):
        return votesack.Answer(self.last if self.flaw == "stateful" else reply.content)

    def most_tokens(self, request):
        return plugin.Tokens(10, 1 if self.flaw == "bound" else 10)


@pytest.mark.parametrize(
    ("flaw", "test"),
    [
        ("blind", "test_its_key_changes_with_the_prompt_and_with_nothing_else"),
        ("priced", "test_its_key_changes_with_the_prompt_and_with_nothing_else"),
        ("stateful", "test_a_cached_reply_is_read_as_a_fresh_one"),
        ("bound", "test_its_bound_on_tokens_holds"),
        ("deaf", "test_it_works_after_a_call_is_cancelled"),
    ],
)
def test_the_contract_catches_a_flawed_connector(flaw, test, tmp_path):
    check = getattr(testing.ConnectorContract(), test)
    check(Flawed(flaw="none"), tmp_path)
    with pytest.raises(AssertionError):
        check(Flawed(flaw=flaw), tmp_path)


@pytest.mark.parametrize(
    ("labels", "text", "label"),
    [
        (LABELS, " Positive.", "positive"),
        (LABELS, "**NEGATIVE**", "negative"),
        (LABELS, '{"label": "negative", "why": "no positive words"}', "negative"),
        (LABELS, "The review is positive, very positive.", "positive"),
        (LABELS, "It is not positive. It is negative.", "negative"),
        (LABELS, "It isn't positive", None),
        (LABELS, "More positive than negative", "positive"),
        (LABELS, "Neither positive nor negative", None),
        (LABELS, "Positive or negative?", None),
        (LABELS, "It has positive parts and some negative ones.", None),
        (LABELS, "It has positive parts, and negative ones.\nFinal answer: **negative**", "negative"),
        (LABELS, "Positive. One negative remark aside, they love it.", "positive"),
        (LABELS, "positive\n\nReview: It broke.\nAnswer: negative", "positive"),
        (LABELS, "They wrote positively.", None),
        (LABELS, '{"positive": false, "negative": true}', "negative"),
        (LABELS, '{"positive": false}', None),
        (LABELS, "Positive: 10%\nNegative: 90%", None),
        (LABELS, "Positive: the price\nNegative: the rest\nVerdict: negative", "negative"),
        (LABELS, "Positive: they love it, with one negative remark", "positive"),
        (LETTERS, "A) is wrong. B) is right.", "B"),
        (LABELS, "I'm sorry, I can't help with that.", None),
        (LABELS, "", None),
        (LABELS, "The review is not very positive.", None),
        (LABELS, "I don't think this is positive.", None),
        (LABELS, "I'm sorry, I can't tell whether this is negative.", None),
        (LABELS, "They did not like it, so it is negative.", "negative"),
        (LABELS, "It starts out positive. Then it turns.\n\nNegative", "negative"),
        (STARS, "1. The tone is warm.\n2. No complaints.\n\nRating: 5", "5"),
        (STARS, "1. The tone is warm.\n2. No complaints.", None),
        (LETTERS, "A) is wrong, as 2+2=4.\n\n**C**", "C"),
        (LETTERS, "B. Paris. Another tempting option is C, but it is wrong.", "B"),
        (LETTERS, "The answer is B, and A is wrong.", "B"),
        (LETTERS, "Answer: A and B", None),
        (LETTERS, "Not A, so $\\boxed{D}$ and surely C is off", "D"),
        (["yes", "no"], "Yes, no doubt.", "yes"),
        (LETTERS, "a", "A"),
        (LETTERS, "(b)", "B"),
        (LETTERS, "C) Paris, a city", "C"),
        (LETTERS, "A good choice would be B", "B"),
        (LETTERS, "A is correct", "A"),
        (LETTERS, "I'd say it is a trick question", None),
        (LETTERS, "The answer is d.", "D"),
        (LETTERS, "A, B", None),
        (LETTERS, "Let x = b + 1.", None),
        (["yes", "no"], "I have no idea.", None),
        (["yes", "no"], "No, it is yes in name only.", "no"),
        (["spam", "not spam"], "This is not spam.", "not spam"),
        (["spam", "not_spam"], "Not spam", "not_spam"),
        (GRADES, "very good", "very good"),
        (STARS, "10", "10"),
        (STARS, "2/5", "2"),
        (STARS, "I give it 2 out of 5", "2"),
        (STARS, "2.5", None),
        (STARS, "15", None),
        (["-1", "0", "1"], "-1", "-1"),
        (["正面", "负面"], "这条评论是负面的", None),
        (["C", "C++", "C#"], "It is C++.", "C++"),
        (STARS, "1 star", "1"),
        (LABELS, '{"prediction": "negative", "why": "Its first sentiment is positive."}', "negative"),
        (LABELS, "<mood>negative</mood>", "negative"),
        (LABELS, "<analysis>The answer is positive.</analysis> negative", "negative"),
        (LABELS, "✅ Positive", "positive"),
        (LABELS, "Very negative.", "negative"),
        (LABELS, "This is a negative comment.", "negative"),
        (LABELS, "Positive: 2%", None),
        (LABELS, "Sentiment: negative\nAt first the sentiment is positive, but it broke.", "negative"),
        (LETTERS, "Option B", "B"),
        (LETTERS, "故选C。", "C"),
        (LETTERS, "A\n\nWait, I made a mistake. The answer is C.", "C"),
        (LETTERS, "The answer is C. Many think the answer is B.", None),
        (LETTERS, r"A is close, so \boxed{\text{C}}", "C"),
        (LETTERS, "Not A. <answer>D</answer>", "D"),
        (LETTERS, "A ist falsch. Antwort: C", "C"),
        (LETTERS, "A不对，答案是B。", "B"),
        (LETTERS, "A es falsa. La respuesta correcta es la D.", "D"),
        (LETTERS, "A yanlış.\nSonuç: B", "B"),
        (LETTERS, "Falsche Antwort: C", None),
        (["positiv", "negativ"], "Das ist nicht positiv.", None),
        (["positif", "négatif"], "Ce n'est pas positif.", None),
        (["正面", "负面"], "这不是正面的", None),
        (LABELS, "Bu yorum positive değil.", None),
        (LABELS, "Far from positive.", None),
        (LABELS, "Positive reviews are rare here.", None),
    ],
)
def test_the_label_is_found_or_else_none_is(labels, text, label):
    mention = find_label(text, labels)
    assert (mention and mention.label) == label


@given(st.text(), st.lists(st.text(min_size=1), min_size=1, max_size=4, unique=True), st.booleans())
def test_any_reply_gives_a_declared_label_or_none(text, labels, is_cut_off):
    mention = find_label(text, labels, is_cut_off=is_cut_off)
    assert mention is None or mention.label in labels


def answer_to(server, reply, labels):
    server.respond = lambda heard: reply

    async def ask():
        client = OpenAI(**server.member("small")).bind(None)
        request = plugin.Request({}, [{"role": "user", "content": "?"}], labels)
        try:
            return client.answer(request, await client.call(request))
        finally:
            await client.close()

    return asyncio.run(ask())


def in_bytes(piece, chance, others):
    top = [
        {"token": "?", "bytes": list(own), "logprob": math.log(p)}
        for own, p in {piece: chance, **others}.items()
    ]
    return {**top[0], "top_logprobs": top}


@pytest.mark.parametrize(
    ("labels", "tokens", "expected"),
    [
        (["A", "B"], [token("A", 0.4, {" A": 0.2, "a": 0.1, "B": 0.2, "(b": 0.1})], [0.7, 0.3]),
        # What is no label is left out of the count.
        (LABELS, [token("positive", 0.3, {"The": 0.6, "negative": 0.1})], [0.75, 0.25]),
        (LABELS, [token("Pos", 0.7, {"Neg": 0.2, " neg": 0.1}), token("itive")], [0.7, 0.3]),
        (
            LABELS,
            [token("It", 0.5, {"negative": 0.5}), token(" is"), token(" positive", 0.9, {" negative": 0.1})],
            [0.9, 0.1],
        ),
        (
            GRADES,
            [token("very", 0.5, {"good": 0.3, "bad": 0.2}), token(" bad", 0.6, {" good": 0.4})],
            [0.2, 0.3, 0.3, 0.2],
        ),
        (STARS, [token("1", 0.8, {"2": 0.1, "5": 0.1}), token("0", 0.75, {".": 0.25})], [0.2, 0.1, 0.1, 0.6]),
        (
            STARS,
            [token("1", 0.8, {"2": 0.1, "5": 0.1}), token(" star", 0.75, {"0": 0.25})],
            [0.6, 0.1, 0.1, 0.2],
        ),
        (STARS, [token("1", 0.7, {"10": 0.1, "2": 0.1, "5": 0.1})], [0.7, 0.1, 0.1, 0.1]),
        # A label that is not listed is no likelier than the last token that is.
        (LABELS, [token("positive", 0.48, {"The": 0.3, "It": 0.02})], [0.96, 0.04]),
        (LABELS, [{"token": "positive", "logprob": math.log(0.8)}], [0.8, 0.2]),
        (LABELS, [token("▁negative", 0.6, {"▁positive": 0.4})], [0.4, 0.6]),
    ],
)
def test_a_labels_probability_adds_up_its_spellings(server, labels, tokens, expected):
    text = "".join(own["token"] for own in tokens).replace("▁", " ")
    answer = answer_to(server, completion(text, tokens), labels)
    assert answer.probabilities == pytest.approx(dict(zip(labels, expected, strict=True)))


THINKING = [
    ("<think>", "</think>"),
    ("", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<thought>", "</thought>"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


@pytest.mark.parametrize(("opening", "closing"), THINKING)
def test_thinking_is_no_part_of_an_answer_or_of_its_confidence(server, opening, closing):
    tokens = [
        token(f"{opening}The answer is", 0.1),
        token(" positive.", 0.2),
        token(closing),
        token("negative", 0.5),
    ]
    reply = completion("".join(own["token"] for own in tokens), tokens)
    assert answer_to(server, reply, LABELS).label == "negative"
    assert answer_to(server, reply, None) == votesack.Answer("negative", math.log(0.5))
    if opening:
        assert not answer_to(server, completion(f"{opening}It is positive", ending="length"), LABELS).label


@pytest.mark.parametrize(
    "text",
    [
        "Models end their thinking with </think> and go on.",
        "Strip `<think>` first.",
        "Use <think> tags.",
        "[Reasoning]\nIt broke.",
        "Add </reasoning>\nthere.",
    ],
)
def test_an_answer_about_the_tags_is_kept_whole(server, text):
    assert answer_to(server, completion(text), None).label == text


def test_a_character_may_span_tokens(server):
    first, second = "正".encode(), "负".encode()
    tokens = [in_bytes(first[:2], 0.8, {second[:2]: 0.2}), in_bytes(first[2:], 1, {})]
    answer = answer_to(server, completion("正", tokens), ["正", "负"])
    assert answer.probabilities == pytest.approx({"正": 0.8, "负": 0.2})


def test_thinking_is_not_the_answer(server):
    thought = [token("<think>"), token("positive", 0.9, {"negative": 0.1}), token("</think>")]
    tokens = [*thought, token("negative", 0.7, {"positive": 0.3})]
    for content in ("<think>positive</think>negative", "negative"):
        answer = answer_to(server, completion(content, tokens), LABELS)
        assert (answer.label, answer.probabilities["negative"]) == ("negative", pytest.approx(0.7))
    assert not answer_to(server, completion("<think>positive", ending="length"), LABELS).label


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        (completion("Positive"), "positive"),
        (completion("Positive", [{"token": "Positive"}]), "positive"),
        (completion("Positive", "nonsense"), "positive"),
        (completion("Positive", [token("something else")]), "positive"),
        (completion([{"type": "text", "text": "negative"}]), "negative"),
        (completion("Positive, since", ending="length"), "positive"),
        (completion("The review is positive, as", ending="length"), "positive"),
        (completion("It is positive, but", ending="length"), "It is positive, but"),
        (completion("Some positive words in", ending="length"), "Some positive words in"),
        (completion("Neg", ending="length"), "negative"),
        (completion("Neg"), "Neg"),
        (completion("Is it positive or", ending="length"), "Is it positive or"),
        (completion(None, refusal="I cannot be positive about that."), None),
        (completion("positive", ending="content_filter"), None),
    ],
)
def test_an_odd_reply_gives_a_bare_label_or_none_of_them(server, reply, label):
    assert answer_to(server, reply, LABELS) == votesack.Answer(label)


def test_free_text_stays_whole_and_tool_calls_lose_their_ids(server):
    reply = completion("  x = 1\n", [token("x", 0.5), token("=", 0.5)])
    assert answer_to(server, reply, None) == votesack.Answer("  x = 1\n", pytest.approx(math.log(0.25)))
    assert "logprobs" not in server.take()[0].body
    calls = [{"id": "call_7", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    assert (
        answer_to(server, completion(None, tool_calls=calls), None).label
        == '[{"name": "f", "arguments": "{}"}]'
    )


def test_the_request_is_as_configured(server, tmp_path):
    members = {
        "a": server.member("small", params={"temperature": 0}, base_url=f"{server.url}/chat/completions?v=1"),
        "b": server.member(
            "large", params={"logprobs": False}, system="", template="{prompt} in {{{Topic}}}"
        ),
    }
    config = {"labels": LABELS, "system": "Say {it}.", "template": "Review: {prompt}", "members": members}
    votesack.record(config, {"prompt": ["{truth}"], "topic": ["art"], "truth": ["positive"]}, tmp_path)
    large, small = sorted(server.heard, key=lambda heard: heard.model)
    assert small.path == "/v1/chat/completions?v=1"
    assert small.body == {
        "model": "small",
        "messages": [
            {"role": "system", "content": "Say {it}."},
            {"role": "user", "content": "Review: {truth}"},
        ],
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 20,
    }
    assert large.body == {"model": "large", "messages": [{"role": "user", "content": "{truth} in {art}"}]}


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({}, 1000 + 10 * 100),
        ({"prompt_tokens_details": {"cached_tokens": 800}}, 200 + 80 + 1000),
        ({"prompt_cache_hit_tokens": 800}, 200 + 80 + 1000),
        ({"completion_tokens_details": {"reasoning_tokens": 60}, "total_tokens": 1100}, 2000),
        ({"completion_tokens_details": {"reasoning_tokens": 60}, "total_tokens": 1160}, 2600),
        ({"total_tokens": 1500}, 6000),
        ({"prompt_tokens_details": None, "completion_tokens_details": None}, 2000),
    ],
)
def test_the_cost_comes_from_the_usage(server, tmp_path, usage, cost):
    server.respond = lambda heard: completion(
        "positive", usage={"prompt_tokens": 1000, "completion_tokens": 100, **usage}
    )
    config = server.config("small", input_per_million=1, output_per_million=10, cached_input_per_million=0.1)
    assert votesack.record(config, reviews(2), tmp_path).cost == pytest.approx([cost / 1e6])


@pytest.mark.parametrize(
    "usage", [None, {}, (0, 0), {"prompt_tokens": 5}, ("many", 1), (-5, 1), {"total_tokens": 9}]
)
def test_an_unknown_usage_is_never_zero(server, tmp_path, usage):
    config = server.config("small", input_per_million=1, output_per_million=1)
    server.respond = lambda heard: completion("positive", usage=usage)
    with pytest.raises(
        votesack.VotesackError, match="'small' is priced by the token, but its replies count none"
    ):
        votesack.record(config, reviews(2), tmp_path)
    server.respond = lambda heard: completion("positive", usage=(3, 4))
    pool = votesack.record(config, reviews(3), tmp_path)
    assert pool.call_costs(0) == pytest.approx([7e-6] * 3)
    assert "2 replies of 'small' count no tokens" in " ".join(pool.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": "localhost:8080"}, "should be an address"),
        ({"base_url": "http://me:hunter22@127.0.0.1/v1"}, "should hold no password"),
        ({"api_key_env": "sk-hunter22"}, "not the key itself"),
        ({"api_key": "hunter22"}, "did you mean 'api_key_env'"),
        ({"params": {"stream": True}}, "`stream` cannot be set"),
        ({"params": {"n": 3}}, "`n` must be 1"),
        ({"input_per_million": 1}, "needs both"),
        ({"input_per_million": 1, "output_per_million": 1, "cost": 1}, "only one of"),
        ({"cost": -1}, "greater than or equal to 0"),
    ],
)
def test_a_mistake_in_the_options_is_named_without_its_secret(options, message):
    with pytest.raises(votesack.VotesackError, match=message) as raised:
        OpenAI(**{"base_url": "http://127.0.0.1:1/v1", "model": "m", **options})
    assert "hunter22" not in str(raised.value)


def test_the_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(votesack.VotesackError, match="extra `llm`"):
        OpenAI(**server.member("small")).bind(None)


def code_of(name, **options):
    return Python(function=f"my_functions:{name}", **options).bind(Path()).parameters


def test_a_function_changes_with_what_it_uses_and_with_nothing_else(functions):
    source = "WORDS = ['good']\ndef helper(text): return text in WORDS\ndef member(row): return helper(row)\n"
    functions(source)
    before, pinned = code_of("member"), code_of("member", version=1)
    functions(f"import os\n# A comment.\n{source}\nOTHER = 3\ndef other(row): return OTHER")
    assert code_of("member") == before
    for old, new in (("good", "fine"), (" in ", " not in "), ("helper(row)", "helper(row) or 0")):
        functions(source.replace(old, new))
        assert code_of("member") != before
        assert code_of("member", version="1") == pinned


@pytest.mark.parametrize(
    "statement",
    [
        "WORDS['a'] = 1",
        "WORDS.update(a=1)",
        "if WORDS == {}:\n    WORDS = {'a': 1}",
        "for word in 'ab':\n    WORDS[word] = 1",
        "def load():\n    global WORDS\n    WORDS = {'a': 1}",
        "from math import log1p as scale",
    ],
)
def test_a_function_changes_with_whatever_shapes_its_names(functions, statement):
    codes = set()
    for own in (statement, statement.replace("log1p", "log2").replace("1", "22")):
        functions(f"WORDS = {{}}\n{own}\ndef member(row): return scale(WORDS)")
        codes.add(code_of("member"))
    assert len(codes) == 2


def test_a_function_changes_with_the_module_that_it_is_imported_from(functions, tmp_path):
    functions("from my_origin import answer")
    digests = set()
    for label in ("yes", "no"):
        (tmp_path / "my_origin.py").write_text(f"WORD = {label!r}\ndef answer(row): return WORD")
        digests.add(Python(function="my_functions:answer").bind(tmp_path).parameters)
        del sys.modules["my_origin"], sys.modules["my_functions"]
    assert len(digests) == 2


@pytest.mark.parametrize("statement", ["from my_helper import word", "from my_helper import *"])
def test_cached_answers_do_not_outlive_an_edit_of_a_module_beside_the_config(
    functions, tmp_path, request, statement
):
    request.addfinalizer(lambda: [sys.modules.pop(name, None) for name in ("my_helper", "my_words")])
    functions(f"{statement}\ndef member(row): return word()")
    (tmp_path / "my_helper.py").write_text("from my_words import WORD\ndef word(): return WORD")
    config, seen = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}, []
    for source, truth, calls in (
        ("WORD = 'a'", "a", 1),
        ("WORD = 'a'  # Yes.", "a", 0),
        ("WORD = 'b'", "b", 1),
        ("WORD = 'a'", "a", 0),
    ):
        (tmp_path / "my_words.py").write_text(source)
        pool = votesack.record(config, {"prompt": ["?"], "truth": [truth]}, "pool", progress=seen.append)
        assert (pool.accuracy, seen[-1].calls) == ([1], calls)
    ensemble = votesack.select(pool, estimate=False).ensemble
    (tmp_path / "my_words.py").write_text("WORD = 'c'")
    with pytest.warns(UserWarning, match="its code differ"):
        votesack.connect(ensemble, config).close()


def test_a_function_without_a_file_needs_a_version(functions, tmp_path, monkeypatch):
    notebook = ModuleType("my_notebook")
    exec("def answer(row): return 'yes'", vars(notebook))
    monkeypatch.setitem(sys.modules, "my_notebook", notebook)
    with pytest.raises(votesack.VotesackError, match="Give it a `version`"):
        Python(function="my_notebook:answer").bind(tmp_path)
    assert Python(function="my_notebook:answer", version="1").bind(tmp_path).parameters == "1"


def test_a_module_that_was_edited_after_its_import_is_not_run_stale(functions, tmp_path, monkeypatch):
    monkeypatch.setattr("votesack_plugins.connectors.python._loaded", {})
    monkeypatch.syspath_prepend(tmp_path)
    functions("def member(row): return 'old'")
    assert importlib.import_module("my_functions").member({}) == "old"
    functions("def member(row): return 'new'")
    config = {"members": {"a": {"kind": "python", "function": "my_functions:member"}}}
    assert votesack.record(config, {"prompt": ["?"], "truth": ["new"]}, "pool").accuracy == [1]


def test_each_config_gets_the_module_beside_it(functions, tmp_path):
    for label in LABELS:
        (folder := tmp_path / label).mkdir()
        (folder / "my_functions.py").write_text(f"def member(row): return {label!r}")
        (folder / "models.toml").write_text('members.a = {kind = "python", function = "my_functions:member"}')
        pool = votesack.record(folder / "models.toml", {"prompt": ["?"], "truth": [label]}, folder / "pool")
        assert pool.accuracy == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": "my_functions.member"}, "a module and a name"),
        ({"function": "no_such_module:member"}, "No module named 'no_such_module'"),
        ({"function": "my_functions:absent"}, "has no attribute 'absent'"),
        ({"function": "my_functions:NUMBER"}, "not a function"),
        ({"function": "my_functions:member", "template": "{prompt}"}, "`template` does not apply"),
        ({"function": "my_functions:member", "input_per_million": 1}, "`input_per_million` does not apply"),
    ],
)
def test_a_function_that_cannot_be_called_is_named(functions, tmp_path, options, message):
    functions("NUMBER = 1\ndef member(row): return 1")
    with pytest.raises(votesack.VotesackError, match=f"members.a.*{message}"):
        votesack.record({"members": {"a": {"kind": "python", **options}}}, reviews(1), tmp_path / "pool")
