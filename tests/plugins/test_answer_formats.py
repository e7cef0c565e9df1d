"""Each format's sameness ignores what it should, and nothing else."""

import json
import random
from fractions import Fraction

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import votesack
from votesack import plugin, testing

JSON, CALLS, NUMBER = map(plugin.AnswerFormat.of, ("json", "tool-calls", "number"))
OPTIONS = {"labels": {"labels": ["A", "B"]}, "regex": {"pattern": r"Option (\w)"}}
REPLIES = {
    "digest": [["a"], ["A"], ['{"a": 1, "b": 2}', '{"b":2,"a":1.0}']],
    "exact": [["a"], ["A"], ["a."]],
    "loose": [["Yes.", '"yes"'], ["1.0", "1"], ["no"]],
    "labels": [["A", "So it is A.", "<think>B?</think>A"], ["(B)"]],
    "regex": [["Option A", "Not Option B, but Option A."], ["Option B"]],
    "number": [
        ["1,000", r"\boxed{1000.0}", "5 + 5 is 10. The answer is $1000."],
        ["1/2", "0.50"],
        ["-1000", "−１０００"],
    ],
    "json": [
        ['{"a": 1, "b": []}', 'Sure:\n```json\n{"b":[],"a":1.0}\n```'],
        ['{"a": true, "b": []}'],
        ["[1]"],
    ],
    "tool-calls": [
        [
            '[{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\\"a\\": 1}"}}]',
            'Let me see. <tool_call>{"name": "f", "arguments": {"a": 1.0}}</tool_call>',
            '[{"type": "tool_use", "id": "2", "name": "f", "input": {"a": 1}}]',
            '[{"f": "{\\"a\\": 1}"}]',
            '{"functionCall": {"name": "f", "args": {"a": 1}}}',
            "[f(a=1)]",
            "Sure! [f(a=1)]",
            "f(a=1)",
        ],
        ["[f(a=1), f(a=1)]"],
        ["[g(a=1)]"],
        ["[g(a=true)]", "[g(a=True)]"],
        ['{"name": "f", "input": {"a": 1}, "price": 2}'],
        ['{"name": "f", "input": {"a": 1}, "price": 3}'],
        ["No tool fits.", "Sorry, I cannot.", "[]", '{"content": "Hello.", "tool_calls": null}'],
    ],
}


class TestFormats(testing.FormatContract):
    @pytest.fixture(params=[entry for entry in votesack.plugins().kinds if entry.role == "format"], ids=str)
    def answer_format(self, request):
        return request.param.component(**OPTIONS.get(request.param.kind, {}))

    @pytest.fixture
    def replies(self, answer_format):
        return REPLIES[answer_format.kind]


texts = st.text(max_size=6) | st.sampled_from(
    ["1.0", "1", "1e+20", "-0.0\n", "```", "</think>", "]\n", "1.0}"]
)
numbers = st.integers(-(10**20), 10**20) | st.floats(-1e15, 1e15)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(texts, values, max_size=3)
calls = st.lists(st.tuples(st.sampled_from(["f", "g"]), objects), min_size=1, max_size=3)


def meaning(value):
    """Equal just for equal JSON values. Python alone would take true for 1."""
    if isinstance(value, dict):
        return frozenset((name, meaning(part)) for name, part in value.items())
    if isinstance(value, list):
        return tuple(map(meaning, value))
    return Fraction(value) if type(value) in (int, float) else repr(value)


def respelt(value, rng):
    if isinstance(value, dict):
        return {name: respelt(value[name], rng) for name in rng.sample(list(value), len(value))}
    if isinstance(value, list):
        return [respelt(part, rng) for part in value]
    return float(value) if type(value) is int and abs(value) < 2**53 and rng.random() < 0.5 else value


def nudged(value, rng):
    """With one small change, which may leave the meaning as it is."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        return value | {(name := rng.choice(list(value))): nudged(value[name], rng)}
    if isinstance(value, list) and value:
        return rng.choice([value[::-1], value[1:], [nudged(value[0], rng), *value[1:]]])
    if isinstance(value, str):
        return rng.choice([value.swapcase(), f"{value} ", value.removesuffix(".0")])
    return rng.choice([json.dumps(value), bool(value), [value], None, int(bool(value))])


def dumped(value, rng):
    return json.dumps(respelt(value, rng), indent=rng.choice([None, 2]), ensure_ascii=rng.random() < 0.5)


@given(objects, st.integers())
def test_json_ignores_order_spacing_fences_prose_and_spelling(value, seed):
    rng = random.Random(seed)
    frames = ["{}", "```json\n{}\n```"]
    if "think>" not in json.dumps(value):
        frames += ["Here it is: {}\nAnything else?", '<think>{{"a": 0}}?</think>\n{}']
    assert {JSON.key(frame.format(dumped(value, rng))) for frame in frames} == {JSON.key(json.dumps(value))}
    assert meaning(json.loads(JSON.key(json.dumps(value)))) == meaning(value)


@given(objects, st.integers())
def test_json_ignores_nothing_else(value, seed):
    other = nudged(value, random.Random(seed))
    assert (JSON.key(json.dumps(value)) == JSON.key(json.dumps(other))) == (meaning(value) == meaning(other))


@given(values, values, values)
def test_only_the_named_fields_count(price, other_price, note):
    key = plugin.AnswerFormat.of({"kind": "json", "fields": ["items.price"]}).key
    one = json.dumps({"items": [{"price": price, "note": note}], "price": note})
    other = json.dumps({"items": [{"price": other_price}]})
    assert (key(one) == key(other)) == (meaning(price) == meaning(other_price))


def as_calls(made, rng):
    spelt = [{"name": name, "arguments": dumped(arguments, rng)} for name, arguments in made]
    listed = [{"id": str(rng.random()), "function": call} for call in rng.sample(spelt, len(spelt))]
    return json.dumps(rng.choice([listed, {"content": f"Step {rng.random()}", "tool_calls": listed}]))


@given(calls, st.integers())
def test_calls_are_the_same_just_when_their_tools_and_arguments_are(made, seed):
    rng = random.Random(seed)
    key, (name, arguments), others = CALLS.key(as_calls(made, rng)), made[0], made[1:]
    assert key
    assert CALLS.key(as_calls(made, rng)) == key
    changed = nudged(arguments, rng)
    assume(isinstance(changed, dict))
    is_same = CALLS.key(as_calls([(name, changed), *others], rng)) == key
    assert is_same == (meaning(changed) == meaning(arguments))
    for different in ([("h", arguments), *others], others, [*made, made[0]]):
        assert CALLS.key(as_calls(different, rng)) != key


decimals = st.decimals(-(10**9), 10**9, places=2)
ENDINGS = ["{}", "First 3, then 4.\nSo we get {}.", r"$\boxed{{{}}}$, as in step 2", "<answer>{}</answer> 7"]
ENDINGS += ["The answer is {}. It took 3 steps.", "2 + 2 = 4\n#### {}", "<think>12</think>**Answer:** {}"]


@given(decimals, decimals, st.sampled_from(ENDINGS), st.sampled_from(["{:f}", "{:,f}", "{:f}00"]))
def test_final_numbers_are_the_same_just_when_their_values_are(one, other, ending, spelling):
    key = NUMBER.key(ending.format(spelling.format(one)))
    assert Fraction(key) == one
    assert (key == NUMBER.key(str(other))) == (one == other)


@given(st.text("abc", min_size=1), st.text("abc", min_size=1), st.text("xyz .\n"))
def test_only_the_last_match_of_a_pattern_counts(one, other, prose):
    key = plugin.AnswerFormat.of({"kind": "regex", "pattern": r"<(\w+)>"}).key
    assert (key(f"<{other}>{prose}<{one}>{prose}") == key(f"<{other}>")) == (one == other)
    assert key(prose) is None


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (JSON, '{"items": [{"a": 1}, {"a": 2'),
        (JSON, "As [1] says, no."),
        (JSON, '{"a": NaN}'),
        (JSON, "[" * 202 + "]" * 202),
        (JSON, '{"a":' * 100_000),
        (JSON, json.dumps({"a": "b" * 1_000_000})),
        (CALLS, '<tool_call>{"name": "f", "arguments": {"a": '),
        (CALLS, '[{"function": {"name": "f", "arguments": "{\\"a\\": "}}]'),
        (CALLS, "[f(a=__import__('os').getcwd())]"),
        (JSON, "{'x': [1, 2], 'y': {}}"),
        (JSON, '{a: 1, "b": {"c": 2}}'),
        (CALLS, '<function=f>{"a": 1}</function>'),
        (NUMBER, "I do not know."),
        (NUMBER, r"\boxed{2\sqrt{3}}"),
        (NUMBER, "So 12 + 5 ="),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_reply_that_does_not_parse_is_no_answer(form, reply):
    assert form.key(reply) is None


@pytest.mark.parametrize(
    ("form", "reply", "key"),
    [
        (JSON, 'The result is [{"a": 1}, {"a": 2}].', '[{"a":1},{"a":2}]'),
        (CALLS, 'I use {city: x}.\n[{"name": "f", "args": {}}]', '[{"arguments":{},"name":"f"}]'),
        (JSON, '{"a": 1}\n\n[1] A source', '{"a":1}'),
        (JSON, '```json\n{"a": 1}\n```\nIf it were empty, I would give {}.', '{"a":1}'),
        (NUMBER, "The answer is 42 (check: 42 / 6 = 7)", "42"),
        (NUMBER, "The answer is 6 * (3 + 4) = 42.", "42"),
        (NUMBER, '{"reasoning": "3 + 4", "answer":7}', "7"),
        (NUMBER, "**Answer:** After 3 weeks, she has **42** apples.", "42"),
        (NUMBER, "He pays **$64** for the 16 glasses.", "64"),
        (NUMBER, "To find the answer: first add 3 and 4.\nSo the total is 7.\n\nAsk me more!", "7"),
        (NUMBER, r"\boxed{1\frac{1}{2}}", "1.5"),
        (NUMBER, "In all:\n\\[\n9 \\times 2 = 18\n\\]", "18"),
        (NUMBER, "#### 18\n\nHope this helps", "18"),
    ],
)
def test_the_answer_is_found_amid_other_figures(form, reply, key):
    assert form.key(reply) == key
