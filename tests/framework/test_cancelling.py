"""`adecide` with clients that mishandle cancellations."""

import asyncio
from contextlib import suppress

import pytest

import votesack

ENSEMBLE = votesack.select({"name": list("abc"), "accuracy": [0.8] * 3}).ensemble


async def leak():
    inner = asyncio.get_running_loop().create_future()
    inner.cancel()
    await inner


async def cancel_own_task():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def wrap():
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError as error:
        raise RuntimeError("500") from error


async def swallow():
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()


def client(mishap, troubled, asked):
    async def ask(name):
        asked.append(name)
        if name in troubled and len(asked) < 100:
            await mishap()
        return "x"

    return ask


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("mishap", [leak, cancel_own_task])
def test_a_cancellation_that_nobody_asked_for_is_one_failed_call(mishap, parallel):
    asked = []
    ask = client(mishap, "a", asked)
    decision = asyncio.run(ENSEMBLE.adecide(ask, on_error="abstain", parallel=parallel, trace=True))
    assert (decision.label, decision.failed, decision.asked, asked) == ("x", ["a"], [*"abc"], [*"abc"])
    with pytest.raises(votesack.VotesackError, match="the call to 'a' was cancelled inside its client"):
        asyncio.run(ENSEMBLE.adecide(ask, parallel=parallel))


@pytest.mark.parametrize("on_error", ["raise", "abstain"])
@pytest.mark.parametrize(("parallel", "expected"), [(False, ["a"]), (True, ["a", "b"])])
@pytest.mark.parametrize("mishap", [wrap, swallow])
def test_a_decision_stops_whatever_the_client_makes_of_it(mishap, parallel, expected, on_error):
    asked = []

    async def scenario():
        ask = client(mishap, expected, asked)
        task = asyncio.create_task(ENSEMBLE.adecide(ask, on_error=on_error, parallel=parallel))
        while len(asked) < len(expected):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), len(asyncio.all_tasks())

    assert (asyncio.run(scenario()), asked) == ((True, 1), expected)


def test_a_wrapped_timeout_is_still_a_timeout():
    with pytest.raises(TimeoutError, match="'a' gave no answer"):
        asyncio.run(ENSEMBLE.adecide(client(wrap, "a", []), timeout=0.01))
