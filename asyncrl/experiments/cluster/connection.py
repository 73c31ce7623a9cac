"""Join a Ray cluster, or start one here, with nothing sent to anyone else."""

import contextlib
import logging
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asyncrl.errors import MisfitError

LOCAL = "local"
_SECONDS_TO_REACH, _SECONDS_TO_JOIN = 5, 15
_OBJECT_STORE_BYTES = 256 << 20  # It holds a few weights and rollouts, and not a third of memory.
_HOME = "USERPROFILE" if sys.platform == "win32" else "HOME"
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray otherwise learns its own address by aiming a socket at a public one, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextlib.contextmanager
def connected(address: str, cpus: int, give_up: Callable[[str], None]) -> Iterator[Any]:
    """Gives the `ray` module. This changes the process's environment for good.

    Args:
        cpus: For a cluster that is started here.
        give_up: Called with the reason, from another thread, if a cluster does not answer.
    """
    os.environ.update(_QUIET)
    if address not in (LOCAL, "auto"):
        _require_listener(address)
    import ray

    if ray.is_initialized():
        raise MisfitError(
            "This program has called ray.init itself, and a forked process cannot share that. "
            "Leave the call out, or pass start_method='spawn'."
        )
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # In case it was imported before.
    options: dict[str, Any] = {"address": address, "logging_level": logging.ERROR}
    try:
        if address == LOCAL:
            with _home_without_probes():
                ray.init(
                    num_cpus=cpus,
                    num_gpus=0,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    **options,
                )
                yield ray
        else:
            _join(ray, options, give_up)
            yield ray
    finally:
        ray.shutdown()


def restore_home() -> None:
    """In a process of a cluster that was started here."""
    if home := os.environ.get("ASYNCRL_HOME"):
        os.environ[_HOME] = home


def _require_listener(address: str) -> None:
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise MisfitError(f"ray is {address!r}; use 'local', 'auto' or the head's 'host:port'.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_REACH).close()
    except (OSError, UnicodeError) as error:
        raise MisfitError(
            f"Cannot reach Ray at {address}: {error}. Use the address that `ray start --head` "
            "printed, and check that no firewall is in the way."
        ) from None


def _join(ray: Any, options: dict[str, Any], give_up: Callable[[str], None]) -> None:
    where = f"Ray at {options['address']}"
    remedy = "Check the address, and that this machine has joined the cluster with `ray start`."
    silence = f"{where} has not answered in {_SECONDS_TO_JOIN} s. {remedy}"
    timer = threading.Timer(_SECONDS_TO_JOIN, give_up, [silence])
    timer.start()
    try:
        ray.init(**options)
    except Exception as error:  # Ray reports these through many types.
        cause = " ".join(str(error).split()).rstrip(".")
        if "Version mismatch" in cause:
            remedy = "Install the same Ray and Python on every machine."
        raise MisfitError(f"Cannot join {where}: {cause}. {remedy}") from None
    finally:
        timer.cancel()


@contextlib.contextmanager
def _home_without_probes() -> Iterator[None]:
    """Ray's head asks the clouds' metadata addresses where it is, unless its home has this file."""
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # For the actors.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with tempfile.TemporaryDirectory(prefix="asyncrl-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ |= {"ASYNCRL_HOME": str(Path.home()), _HOME: home}  # Actors move back.
        yield
