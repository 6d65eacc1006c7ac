"""Start a private Ray, or join a cluster. Ray is imported late, since it is an extra."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from unalike.core import telemetry
from unalike.core.errors import InputError, quoted, require

_SECONDS_TO_ANSWER = 5

_ENVIRONMENT = {
    **telemetry.OFF,
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    # On any system, this makes Ray take loopback as its address. Otherwise it asks for the route
    # to a public DNS server, and listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers hide the GPUs that they were not given by themselves. Unset, this draws a warning.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


def check(address: str | None) -> None:
    """Raise InputError if Ray is missing, or nothing answers at `address`."""
    require("ray", 'engine.executor = "ray"', "ray")
    if address is None:
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(
            f"engine.address is {quoted(address)}. Give the HOST:PORT that `ray start --head` "
            "printed, and run on one of the cluster's machines."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER).close()
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, error) from None


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """A connection to Ray. One that the calling program made is used, and left open."""
    import ray

    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, joined):
            raise InputError(
                f"engine.address is {quoted(address)}, and this program has already joined Ray at "
                f"{joined}. Leave the address out, or call ray.shutdown() first."
            )
        yield
        return
    with ExitStack() as stack:
        # Ray takes this signal over, and never gives it back.
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        stack.callback(ray.shutdown)
        with confined():
            if address is None:
                _start(cpus)
            else:
                _join(address)
        yield


@contextmanager
def confined() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback alone, and report to nobody."""
    with (
        patch.dict(os.environ, _ENVIRONMENT),
        # Read from the environment when Ray is imported, which may have happened already.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With the dashboard and usage statistics both off, this server would still start, only to
        # query the clouds' metadata addresses. Ray has no setting for that.
        patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
    ):
        yield


def _start(cpus: int) -> None:
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        # Where Ray counts TPUs, it asks a metadata address about them.
        resources={"TPU": 0},
        include_dashboard=False,
        logging_level=logging.ERROR,
    )


def _join(address: str) -> None:
    import ray

    try:
        # Ray's twenty tries would take minutes, where something else listens at the address.
        with patch("ray._private.ray_constants.NUM_REDIS_GET_RETRIES", 1):
            ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError) as error:
        raise _unreachable(address, error.__cause__ or error) from None


def _unreachable(address: str, error: BaseException) -> InputError:
    reason = str(error).strip().rpartition("\n")[2]
    return InputError(
        f"engine.address: cannot join a Ray cluster at {quoted(address)}: {quoted(reason, 300)}. "
        "Start the cluster and run on one of its machines, or leave the address out."
    )
