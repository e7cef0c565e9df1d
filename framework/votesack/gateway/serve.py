"""`serve`: runs the gateway on uvicorn, in this process or in several."""

import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from votesack import defaults
from votesack.config import as_user_error
from votesack.errors import VotesackError, listed, printable
from votesack.gateway.settings import GatewaySettings
from votesack.io.files import ConfigSource
from votesack.policy.ensemble import Ensemble
from votesack.runtime.connect import LiveEnsemble

if TYPE_CHECKING:
    from starlette.applications import Starlette


_FOR_WORKERS, _METRICS_FOLDER = "VOTESACK_WORKER", "PROMETHEUS_MULTIPROC_DIR"
# Longer than balancers and clients keep an idle connection, so that none reuses one as it is being closed.
_KEEP_ALIVE_SECONDS = 75
# After that long, OpenAI's client has given up on a reply.
_SECONDS_TO_FINISH = 600
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_log = logging.getLogger("votesack")


def serve(
    ensemble: str | os.PathLike[str] | Ensemble,
    config: ConfigSource,
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    api_key_env: str | None = None,
    log: str | os.PathLike[str] | None = None,
    log_prompts: bool = False,
    log_columns: Iterable[str] = (),
    workers: int = 1,
    mean_budget: float | None = None,
    max_body: int = defaults.MAX_BODY,
    max_open: int = defaults.MAX_OPEN,
    sticky: bool = True,
    overrides: Iterable[str] = (),
) -> None:
    """Serve an ensemble behind OpenAI's API, until SIGTERM or Ctrl-C. It ignores SIGHUP.

    Args:
        ensemble, config, log, log_prompts, log_columns, sticky, overrides: As for `connect`.
        host: Any but a loopback address needs `api_key_env`.
        port: With 0, any that is free.
        api_key_env: The environment variable that holds the key which clients must send.
        workers: Processes. More than one need the ensemble and the config as files.
        mean_budget: The mean cost to warn above; by default, the budget that the ensemble was chosen under.
        max_body: The most bytes in a request.
        max_open: The most open requests in each worker.
    """
    if not all(map(find_spec, ("uvicorn", "starlette", "prometheus_client"))):
        raise VotesackError(
            "serving needs votesack's extra `llm`; install it again with that, as in: pip install '.[llm]'"
        )
    with as_user_error():
        settings = GatewaySettings(
            host=host,
            port=port,
            api_key_env=api_key_env,
            workers=workers,
            mean_budget=mean_budget,
            max_body=max_body,
            max_open=max_open,
        )
    settings.key()
    if workers > 1 and (isinstance(ensemble, Ensemble) or isinstance(config, Mapping)):
        raise VotesackError("workers: each reads the ensemble and the config itself, so give both as files")
    port = _free_port(host, port)
    columns = [log_columns] if isinstance(log_columns, str) else list(log_columns)
    arguments: list[Any] = [ensemble, config, log, log_prompts, columns, list(overrides), sticky]
    # Also with workers, so that a mistake is told once, and before any starts.
    live = LiveEnsemble(*arguments)
    if live.ensemble.budget is None and mean_budget is None:
        _log.info("The ensemble keeps no budget. To be warned of a high mean cost, give `mean_budget`.")
    _allow_many_connections()
    with _announcing(live.ensemble, host, port), _ending_quietly():
        if workers == 1:
            from votesack.gateway.app import gateway

            _run(gateway(live, settings), settings, port)
        else:
            _run_workers(arguments, settings, port)


def _run_workers(arguments: list[Any], settings: GatewaySettings, port: int) -> None:
    """Start the workers. They read their setup from the environment, as prometheus-client must."""
    setup = json.dumps([arguments, settings.model_dump()], default=os.fspath)
    before = os.environ.copy()
    with tempfile.TemporaryDirectory(prefix="votesack-metrics-") as folder:
        os.environ.update({_FOR_WORKERS: setup, _METRICS_FOLDER: folder})
        try:
            _run(f"{__name__}:{worker_app.__name__}", settings, port)
        finally:
            os.environ.clear()
            os.environ.update(before)


def worker_app() -> "Starlette":
    """What uvicorn calls in each worker."""
    from votesack.gateway.app import gateway

    arguments, settings = json.loads(os.environ[_FOR_WORKERS])
    # The first process has said all that there is to say at the start.
    with warnings.catch_warnings(action="ignore"):
        live = LiveEnsemble(*arguments)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    _log.addHandler(handler)
    warnings.showwarning = lambda message, *_: _log.warning("%s", message)
    threading.Thread(target=_end_with_parent, name="votesack-orphan", daemon=True).start()
    return gateway(live, GatewaySettings(**settings), Path(os.environ[_METRICS_FOLDER]))


def _end_with_parent() -> None:
    """End this worker when its parent ends, or the workers of a killed process would keep its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run(app: "Starlette | str", settings: GatewaySettings, port: int) -> None:
    import uvicorn
    from uvicorn.supervisors.multiprocess import SIGNALS, Process

    # Or else it would replace the workers, whose clients would lose their connections.
    SIGNALS.pop(getattr(signal, "SIGHUP", 0), None)
    # Or else it would kill a worker that misses a ping, as one does while a function holds the GIL.
    Process.is_alive = lambda self, timeout=0: self.process.is_alive()  # type: ignore[method-assign]
    uvicorn.run(
        app,
        factory=isinstance(app, str),
        host=settings.host,
        port=port,
        workers=settings.workers,
        ws="none",
        lifespan="on",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )


def _free_port(host: str, port: int) -> int:
    """The port itself, or a free one for 0. It is tried first, for a plain message if it is taken."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as trial:
            return int(trial.getsockname()[1])
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise VotesackError(f"cannot listen on {printable(host)}, port {port}: {cause}") from None


def _allow_many_connections() -> None:
    """Raise the limit on open files, which is usually 1,024 or 256. Each open request holds several."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


@contextmanager
def _announcing(ensemble: Ensemble, host: str, port: int) -> Iterator[None]:
    """Gives the address once it takes connections, so that a script can wait for that line."""
    has_ended = threading.Event()

    def announce() -> None:
        while not has_ended.wait(0.02):
            with suppress(OSError), socket.create_connection((_OWN_ADDRESS.get(host, host), port), timeout=1):
                address = f"[{host}]" if ":" in host else host
                _log.info("Serving %s at http://%s:%d/v1", listed(ensemble.members), address, port)
                return

    threading.Thread(target=announce, name="votesack-announce", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


@contextmanager
def _ending_quietly() -> Iterator[None]:
    """Once its requests are done, uvicorn raises the signal again. That must not kill the caller."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, signal.default_int_handler) for number in signals}
    if is_main and hasattr(signal, "SIGHUP"):
        # What rotates logs often sends it. Workers inherit this.
        before[signal.SIGHUP] = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
