"""Joins a Ray cluster that is running, and tells what it has room for."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray._private.services import get_ray_address_from_environment
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError, RayTaskError

from dropnet.errors import DropnetError

_CONNECT_SECONDS = 10
_MOST_CORES_PER_GPU = 8
_ADVICE = "Run dropnet on a node of a running cluster, with --ray auto or the head's HOST:PORT."


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Never starts a cluster: Ray's head asks cloud metadata servers where it is."""
    try:
        if address == "auto":  # This may come from a file that a dead cluster has left behind.
            address = get_ray_address_from_environment(address, None)
        _check_listening(address)
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise DropnetError(f"Cannot join the Ray cluster: {error}\n{_ADVICE}") from error
    try:
        yield
    except (RayError, ExecutionTimeoutError) as error:
        raise _explained(error) from error
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        head = urlsplit(f"//{address}")
        if head.path or head.username or not head.port:
            raise ValueError
        socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise DropnetError(f"--ray takes no URL, and starts no cluster. {_ADVICE}") from None
    except OSError as error:
        raise DropnetError(f"No Ray cluster answers at {address} ({error}). {_ADVICE}") from error


def _explained(error: Exception) -> DropnetError:
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, DropnetError):
        return DropnetError(str(cause))
    if "ModuleNotFoundError" in str(error):
        return DropnetError(f"Install dropnet with its 'ray' extra on every node.\n{error}")
    return DropnetError(f"The job stopped. Repeat the command to go on.\n{error}")


def _nodes() -> list[tuple[int, int]]:
    """The cores and GPUs of each."""
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]


def cores_per_gpu() -> int:
    """What every GPU can have for decoding, or 0 if there is none."""
    shares = [max(cores // gpus, 1) for cores, gpus in _nodes() if cores and gpus]
    return min(*shares, _MOST_CORES_PER_GPU) if shares else 0


def room_for_workers(threads: int, on_gpu: bool) -> int:
    room = sum(min(cores // threads, gpus if on_gpu else cores) for cores, gpus in _nodes())
    if not room:
        needed = f"{'a GPU and ' * on_gpu}{threads} CPU{'s' * (threads > 1)}"
        raise DropnetError(f"No node has {needed}. Add one, or change --device or --threads.")
    return room
