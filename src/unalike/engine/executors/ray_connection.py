"""Start a private Ray, or join a cluster. Ray is imported late, since it is an extra."""

import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from unalike.core import telemetry
from unalike.core.errors import InputError, quoted, require

_SECONDS_TO_ANSWER = 5
# The opening of HTTP/2 and an empty SETTINGS frame. A gRPC server answers with one of its own.
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"

# At 0, on any system, this makes Ray take loopback as its address. Otherwise it asks for the route
# to a public DNS server, and listens on every interface.
_MULTI_NODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# Workers hide the GPUs that they were not given by themselves. Unset, this draws a warning.
_OWN_GPUS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_CONFINED = {
    **_OWN_GPUS,
    **telemetry.OFF,
    _MULTI_NODE: "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    # Even with usage statistics off, Ray queries the clouds' metadata addresses, and has no setting
    # for that. It does so in plain HTTP with `requests`, which refuses a proxy without a host
    # before it looks anything up. HTTPS is left alone.
    "http_proxy": "http://",
    "no_proxy": "",
    "NO_PROXY": "",
}


def check(address: str | None) -> None:
    """Raise InputError if Ray is missing, or no Ray answers at `address`."""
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
        with socket.create_connection((host.strip("[]"), int(port)), _SECONDS_TO_ANSWER) as link:
            # Ray itself would try for minutes, where another program listens.
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
                link.sendall(_GREETING)
                if link.recv(9)[3:4] != b"\4":
                    raise ConnectionError("another program listens there")
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, error) from None


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[None]:
    """A connection to Ray. One that the calling program made is used, and left open."""
    import_on_loopback()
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
        init = partial(ray.init, logging_level=logging.ERROR)
        if address is None:
            with confined():
                init(address="local", num_cpus=cpus, resources={"TPU": 0}, include_dashboard=False)
        else:
            try:
                with _environment(_OWN_GPUS):
                    init(address=address)
            except (ConnectionError, RuntimeError) as error:
                raise _unreachable(address, error.__cause__ or error) from None
        yield


@cache
def import_on_loopback() -> bool:
    """Import Ray, and say whether it keeps to loopback, which it decides as it is imported."""
    in_time = "ray" not in sys.modules or os.environ.get(_MULTI_NODE) == "0"
    with _environment({_MULTI_NODE: "0"}):
        importlib.import_module("ray")
    return in_time


@contextmanager
def confined() -> Iterator[None]:
    """Ray nodes that start in this block listen on loopback alone, and report to nobody."""
    if not import_on_loopback():
        raise InputError(
            "This program imported Ray before unalike did, so a private Ray would be open to the "
            f"network. Set {_MULTI_NODE}=0 before that import, or call ray.init() yourself."
        )
    with _environment(_CONFINED):
        yield


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _unreachable(address: str, error: BaseException) -> InputError:
    reason = str(error).strip().rpartition("\n")[2]
    return InputError(
        f"engine.address: cannot join a Ray cluster at {quoted(address)}: {quoted(reason, 300)}. "
        "Start the cluster and run on one of its machines, or leave the address out."
    )
