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
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from votesack import defaults
from votesack.config import as_user_error
from votesack.errors import VotesackError, listed, printable
from votesack.gateway.settings import GatewaySettings
from votesack.io.files import ConfigSource
from votesack.policy.ensemble import Ensemble
from votesack.runtime.lineup import LiveOptions, live_options
from votesack.runtime.live import LiveEnsemble

if TYPE_CHECKING:
    from starlette.types import ASGIApp


_FOR_WORKERS, _METRICS_FOLDER = "VOTESACK_WORKER", "PROMETHEUS_MULTIPROC_DIR"
# Longer than balancers and clients keep an idle connection, so that none reuses one as it is being closed.
_KEEP_ALIVE_SECONDS = 75
# After that long, OpenAI's client has given up on a reply.
_SECONDS_TO_FINISH = 600
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}

_log = logging.getLogger("votesack")


def serve(
    ensemble: str | os.PathLike[str] | Ensemble | None = None,
    config: ConfigSource | None = None,
    *,
    reference: str | None = None,
    promise: float | None = None,
    audit: float | None = None,
    out: str | os.PathLike[str] | None = None,
    on_defer: str | None = None,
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
    """Serve an ensemble behind OpenAI's API, until SIGTERM or Ctrl-C. SIGHUP reloads its files.

    Args:
        ensemble, config, reference, promise, audit, out, on_defer, mean_budget: As for `connect`.
        log, log_prompts, log_columns, sticky, overrides: Likewise.
        host: Any but a loopback address needs `api_key_env`.
        port: With 0, any that is free.
        api_key_env: The environment variable that holds the key which clients must send.
        workers: Processes. More than one need the ensemble and the config as files.
        max_body: The most bytes in a request.
        max_open: The most open requests in each worker.
    """
    arguments = locals()
    options = live_options(arguments)
    if not all(map(find_spec, ("uvicorn", "starlette", "prometheus_client"))):
        raise VotesackError(
            "serving needs votesack's extra `llm`; install it again with that, as in: pip install '.[llm]'"
        )
    with as_user_error():
        settings = GatewaySettings(**{name: arguments[name] for name in GatewaySettings.model_fields})
    settings.key()
    if workers > 1 and (isinstance(ensemble, Ensemble) or isinstance(config, Mapping)):
        raise VotesackError("workers: each reads the ensemble and the config itself, so give both as files")
    settings = settings.model_copy(update={"port": _free_port(host, port)})
    _allow_many_connections()
    with tempfile.TemporaryDirectory(prefix="votesack-workers-") as folder:
        # Also with workers, so that a mistake is told once, and before any starts.
        live = LiveEnsemble(ensemble, config, options, Path(folder) if workers > 1 else None)
        if live.lineup.ladder.budget is None and promise is None:
            _log.info("The ensemble keeps no budget. To be warned of a high mean cost, give `mean_budget`.")
        with closing(live), _announcing(live.lineup.home.ensemble, settings), _taking_signals(live):
            if workers == 1:
                from votesack.gateway.app import gateway

                _run(gateway(live, settings), settings)
            else:
                live.watch()
                setup = [ensemble, config, options.model_dump(), settings.model_dump()]
                _run_workers(json.dumps(setup, default=os.fspath), folder, settings)


def _run_workers(setup: str, folder: str, settings: GatewaySettings) -> None:
    """Start the workers. They read their setup from the environment, as prometheus-client must."""
    before = os.environ.copy()
    os.environ.update({_FOR_WORKERS: setup, _METRICS_FOLDER: folder})
    try:
        _run(f"{__name__}:{worker_app.__name__}", settings)
    finally:
        os.environ.clear()
        os.environ.update(before)


def worker_app() -> "ASGIApp":
    """What uvicorn calls in each worker."""
    from votesack.gateway.app import gateway

    if hasattr(signal, "SIGHUP"):
        # It may be sent to the whole group. A worker reloads once the first process has.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ensemble, config, options, settings = json.loads(os.environ[_FOR_WORKERS])
    folder = Path(os.environ[_METRICS_FOLDER])
    live = LiveEnsemble(ensemble, config, LiveOptions(**options), folder, is_worker=True)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("warning: %(message)s"))
    _log.addHandler(handler)
    warnings.showwarning = lambda message, *_: _log.warning("%s", message)
    threading.Thread(target=_end_with_parent, name="votesack-orphan", daemon=True).start()
    return gateway(live, GatewaySettings(**settings), folder)


def _end_with_parent() -> None:
    """End this worker when its parent ends, or the workers of a killed process would keep its port."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run(app: "ASGIApp | str", settings: GatewaySettings) -> None:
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
        port=settings.port,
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
def _announcing(ensemble: Ensemble, settings: GatewaySettings) -> Iterator[None]:
    """Print the address once it takes connections, so that a script can wait for that line."""
    host, port = settings.host, settings.port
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
def _taking_signals(live: LiveEnsemble) -> Iterator[None]:
    """SIGHUP reloads. When it has finished, uvicorn raises SIGTERM again, which must not kill the caller."""
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, signal.default_int_handler) for number in signals}
    if is_main and hasattr(signal, "SIGHUP"):
        before[signal.SIGHUP] = signal.signal(signal.SIGHUP, lambda *_: live.reload_soon())
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
