"""Joins a Ray cluster, or starts one on this machine."""

import logging
import os
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from .. import _native, gpus
from ..errors import ArgumentError, MissingExtraError, UnsupportedError
from .sizing import Share

try:
    import ray
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"--ray needs {error.name}. In a clone, run: pip install '.[ray]'. "
        "With a wheel, ask for its extra 'ray'."
    ) from None

LOCAL = "local"
_CONNECT_SECONDS = 10
_STORE_BYTES = 256 << 20  # only lines and records pass through it


@contextmanager
def loopback_only() -> Iterator[None]:
    """Nodes that start in this block take the loopback address, and contact no other machine."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray would store one in the home folder
    }
    with (
        patch.dict(os.environ, variables),
        # Ray read the second variable when it was imported. Without it, even 127.0.0.1 is replaced.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage stats off, this process asks the clouds' metadata addresses
        # who the provider is. Ray has no switch for it.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port is not None:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@contextmanager
def connected(address: str) -> Iterator[list[Share]]:
    """Gives what each node has."""
    with ExitStack() as stack:
        options: dict[str, Any] = {}
        if address == LOCAL:
            try:
                stack.enter_context(loopback_only())
            except AttributeError:
                raise UnsupportedError(
                    f"Ray {ray.__version__} cannot be kept to this machine. Run 'ray start --head', and pass "
                    "--ray auto."
                ) from None
            options = {
                "num_cpus": _native.default_thread_count(),
                "num_gpus": 0 if gpus.USES_METAL else gpus.count(),
                "resources": {"TPU": 0},  # or finding one would lead to the metadata address too
                "object_store_memory": _STORE_BYTES,
                "include_dashboard": False,
            }
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings
        stack.callback(ray.shutdown)
        try:
            _check_reachable(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise ArgumentError(
                f"Cannot use Ray at {address!r}: {str(error).rstrip('.')}. "
                f"Give the head node's HOST:PORT, or '{LOCAL}' for a cluster on this machine."
            ) from None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        yield [Share(int(node.get("CPU", 0)), node.get("GPU", 0)) for node in nodes]
