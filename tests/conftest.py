import gc
import os
import sys
import textwrap
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from chat import ChatServer
from votesack.cli import main

# Idle BLAS threads would spin for a tenth of a second after each call, on the core of the other worker.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
# Each full collection scans every library that the tests have imported.
gc.set_threshold(20_000)

_shared = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=30, derandomize=True, **_shared)
settings.register_profile("thorough", max_examples=3000, **_shared)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@dataclass
class Ran:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Ran(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def server(monkeypatch):
    """With waits between retries that are next to nothing."""
    monkeypatch.setattr("votesack.runtime.caller._FIRST_WAIT", 0.001)
    with ChatServer() as running:
        yield running


@pytest.fixture
def serve():
    """Starts gateways in threads, with the arguments of `votesack.serve`."""
    from gateways import running_gateway

    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(running_gateway(*arguments, **options))


@pytest.fixture
def functions(tmp_path, monkeypatch):
    """Writes the module `my_functions` into the folder that a config in a mapping starts from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "my_functions.py").write_text(textwrap.dedent(source))

    yield write
    sys.modules.pop("my_functions", None)
