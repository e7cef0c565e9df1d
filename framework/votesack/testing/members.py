"""The contracts for where answers come from: connectors, formats, readers and classifiers."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
from hypothesis import strategies as st

import votesack
from votesack import plugin
from votesack.io.logs.files import DiskFile
from votesack.testing.checks import (
    Contract,
    assert_repeats,
    assert_round_trips,
    call_every_method,
    seeds_used,
)

_LABELS = np.array(["a", "b", "c"] * 100)
_FEATURES = np.random.default_rng(0).random((300, 4)) + 0.3 * np.tile(np.eye(3, 4), (100, 1))


class ConnectorContract(Contract):
    """Needs the fixture `connector`, which is really called about a dozen times: point it at a mock."""

    prompts: ClassVar[list[str]] = ["The first prompt.", "The second prompt.", "A third, with “quotes”."]

    @pytest.fixture
    def folder(self) -> Path:
        """Where the connector's paths start."""
        return Path.cwd()

    def test_config_round_trips(self, connector: plugin.Connector) -> None:
        assert_round_trips(connector)

    def test_its_key_changes_with_the_prompt_and_with_nothing_else(
        self, connector: plugin.Connector, folder: Path
    ) -> None:
        def keys(options: plugin.Connector) -> list[str]:
            client = options.bind(folder)
            return [json.dumps(client.key(_request(options, text)), sort_keys=True) for text in self.prompts]

        assert len(set(keys(connector))) == len(self.prompts), "different prompts need different keys"
        changed = connector.model_copy(update={"cost": 7.0, "timeout": 7.0, "concurrency": 7, "retries": 7})
        assert keys(changed) == keys(connector), "a new price or limit must pay for nothing"

    def test_it_names_its_model(self, connector: plugin.Connector, folder: Path) -> None:
        """It also calls every method that needs no reply, since the cache relies on their repeating."""

        def use() -> object:
            client, request = connector.bind(folder), _request(connector, self.prompts[0])
            assert client.model, "`model` must name what is called"
            found = client.model, client.parameters, client.dependencies, client.key(request)
            return found, call_every_method(connector, plugin.Connector)

        assert_repeats(connector, use)

    def test_a_cached_reply_is_read_as_a_fresh_one(self, connector: plugin.Connector, folder: Path) -> None:
        async def check(client: plugin.Client, request: plugin.Request) -> None:
            for reply in (await client.call(request), await client.stream(request, lambda chunk: None)):
                cached = replace(reply, content=json.loads(json.dumps(reply.content)), completion=None)
                answer = client.answer(request, replace(cached, completion=reply.completion))
                assert answer.label is not None or answer.probabilities, "the mock should give an answer"
                assert connector.bind(folder).answer(request, cached) == answer, "`answer` must keep no state"

        self._run(connector, folder, check)

    def test_it_reads_a_logged_reply(self, connector: plugin.Connector, folder: Path) -> None:
        client, request = connector.bind(folder), _request(connector, self.prompts[0])
        if reply := client.logged_reply({"choices": [{"message": {"role": "assistant", "content": "Yes"}}]}):
            assert client.answer(replace(request, labels=None), reply).label == "Yes"

    def test_its_bound_on_tokens_holds(self, connector: plugin.Connector, folder: Path) -> None:
        async def check(client: plugin.Client, request: plugin.Request) -> None:
            most, reply = client.most_tokens(request), await client.call(request)
            used, prices = reply.tokens, [*connector.token_prices(reply), *connector.token_prices(None)]
            assert all(price >= 0 for price in prices), "`token_prices` must be 0 or more"
            assert used is None or used.read > 0, "unknown tokens must be None, not zero"
            if most and used:
                assert used.read <= most.read, "`most_tokens` must bound what is read"
                assert used.written <= most.written, "`most_tokens` must bound what is written"

        self._run(connector, folder, check)

    def test_it_works_after_a_call_is_cancelled(self, connector: plugin.Connector, folder: Path) -> None:
        async def check(client: plugin.Client, request: plugin.Request) -> None:
            call = asyncio.create_task(client.call(request))
            await asyncio.sleep(0)
            if call.cancel():
                await asyncio.wait([call])
                assert call.cancelled(), "a call must not swallow its cancellation"
            await client.call(request)

        self._run(connector, folder, check)

    def test_a_second_recording_makes_no_call(
        self, connector: plugin.Connector, folder: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.chdir(folder)
        config, data = {"members": {"member": connector}}, {"prompt": self.prompts, "truth": self.prompts}
        for calls in (len(self.prompts), 0):
            seen: list[votesack.RecordingProgress] = []
            pool = votesack.record(config, data, tmp_path / "pool", progress=seen.append)
            assert (pool.examples, seen[-1].calls) == (len(self.prompts), calls)

    def _run(self, connector: plugin.Connector, folder: Path, check: Callable[..., Awaitable[None]]) -> None:
        async def main() -> None:
            client = connector.bind(folder)
            try:
                await asyncio.wait_for(
                    check(client, _request(connector, self.prompts[-1])), connector.timeout
                )
            finally:
                await client.close()

        asyncio.run(main())


def _request(connector: plugin.Connector, prompt: str) -> plugin.Request:
    return plugin.Request(
        {"prompt": prompt}, [{"role": "user", "content": prompt}] if connector.chats else ()
    )


class FormatContract(Contract):
    """Needs the fixtures `answer_format`, and `replies`: for each of a few answers, replies that hold it."""

    def test_config_round_trips(self, answer_format: plugin.AnswerFormat) -> None:
        assert_round_trips(answer_format)
        assert plugin.AnswerFormat.of(answer_format.spec) == answer_format

    def test_replies_share_a_key_just_when_they_hold_one_answer(
        self, answer_format: plugin.AnswerFormat, replies: Sequence[Sequence[str]]
    ) -> None:
        keys = [set(map(answer_format.key, same)) for same in replies]
        assert all(len(own) == 1 and all(own) for own in keys), "each answer must have one key"
        assert len(set.union(*keys)) == len(keys), "different answers must differ in their keys"
        for same, (key,) in zip(replies, keys, strict=True):
            assert set(map(answer_format.truth_key, same)) == {key}, "a truth must get a reply's key"
            assert answer_format.extracts or answer_format.key(key or "") == key, "a label is its own key"

    def test_any_text_is_read_and_read_alike(
        self, answer_format: plugin.AnswerFormat, replies: Sequence[Sequence[str]]
    ) -> None:
        def check(text: str) -> None:
            use = partial(call_every_method, answer_format, plugin.AnswerFormat, reply=text, truth=text)
            assert_repeats(answer_format, use)
            assert (use()["key"] is None) == (use()["answer_in"] is None), "a `check` must get each answer"

        known = st.sampled_from([reply for same in replies for reply in same])
        cut_short = st.builds(lambda reply, end: reply[:end], known, st.integers(0, 99))
        self.for_all(st.lists(known | cut_short | st.text(), max_size=3).map("".join), check)


class ReaderContract(Contract):
    """Needs the fixtures `reader`, and `log`: the path of a small file that it reads."""

    def test_config_round_trips(self, reader: plugin.Reader) -> None:
        assert_round_trips(reader)

    def test_it_claims_its_log_and_no_strangers(
        self, reader: plugin.Reader, log: Path, tmp_path: Path
    ) -> None:
        assert reader.claims(DiskFile(log)), "it must claim its own log"
        for name, text in {"list.json": "[1]", "other.json": "{}", "notes.md": "Some notes."}.items():
            (tmp_path / name).write_text(text)
            assert not reader.claims(DiskFile(tmp_path / name)), f"it must not claim {name}: {text}"

    def test_the_same_log_gives_the_same_entries(self, reader: plugin.Reader, log: Path) -> None:
        entries = list(reader.read(DiskFile(log)))
        assert entries, "its log must hold answers"
        assert entries == list(reader.read(DiskFile(log))), "a reader must keep no state"
        assert_repeats(reader, lambda: list(reader.read(DiskFile(log))))
        keys = {(entry.member, entry.example, entry.repeat) for entry in entries}
        assert len(keys) == len(entries), "runs of one example must differ in `repeat`"
        in_columns = sum(len(run.examples) for run in reader.read_columns(DiskFile(log)))
        assert in_columns == len(entries), "`read_columns` must give the answers that `read` does"

    def test_a_log_that_is_cut_short_adds_no_examples(
        self, reader: plugin.Reader, log: Path, tmp_path: Path
    ) -> None:
        whole, content = votesack.collect(log, reader=reader).examples, log.read_bytes()
        for length in range(0, len(content), len(content) // 7 + 1):
            (tmp_path / log.name).write_bytes(content[:length])
            with suppress(votesack.VotesackError):
                assert votesack.collect(tmp_path / log.name, reader=reader).examples <= whole


class ClassifierContract(Contract):
    """Needs the fixture `classifier`."""

    def test_config_round_trips(self, classifier: plugin.Classifier) -> None:
        assert_round_trips(classifier)

    def test_it_builds_a_fresh_scikit_learn_classifier(self, classifier: plugin.Classifier) -> None:
        from sklearn.base import clone, is_classifier

        assert is_classifier(clone(classifier.build(0)))
        assert classifier.build(0) is not classifier.build(0), "each call must build a new estimator"

    def test_it_predicts_text_labels_repeatably(self, classifier: plugin.Classifier) -> None:
        first, second = (
            classifier.build(7).fit(_FEATURES[:60], _LABELS[:60]).predict(_FEATURES[60:]) for _ in range(2)
        )
        assert len(first) == 240
        assert set(first) <= set(_LABELS)
        assert np.array_equal(first, second), "the same seed must give the same predictions"

    def test_its_seed_reaches_whatever_is_random(self, classifier: plugin.Classifier) -> None:
        if "random_state" in classifier.model_dump_json():
            return

        def fitted(estimator: Any) -> list[Any]:
            estimator.fit(_FEATURES[:60], _LABELS[:60])
            methods = (estimator.predict, getattr(estimator, "predict_proba", estimator.predict))
            return [method(_FEATURES[60:]).tolist() for method in methods]

        with seeds_used(classifier) as first:
            one = fitted(classifier.build(1))
        with seeds_used(classifier) as second:
            other = fitted(classifier.build(2))
        assert not set(first) & set(second), "it ignores its seed: a generator has a hard-coded one"
        assert one == fitted(classifier.build(1)), "it ignores its seed: the same seed gave another model"
        reseeded = classifier.build(1)
        seeded = [name for name in reseeded.get_params() if name.endswith("random_state")]
        reseeded.set_params(**dict.fromkeys(seeded, 12345))
        assert one != other or one == fitted(reseeded), "it ignores its seed: pass it on as `random_state`"
