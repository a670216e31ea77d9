"""Joins a running Ray cluster, lists the images, and has Ray Data hand them to the workers."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
import ray.data
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError, RayTaskError

from dropnet import __version__
from dropnet.cluster.inputs import Inputs
from dropnet.cluster.worker import PartTagger, Setup, chosen_runner
from dropnet.errors import DropnetError, no_images
from dropnet.files import path_text
from dropnet.model.thresholds import DecisionRule
from dropnet.model_folder import SPEC_FILE, ModelFolder
from dropnet.tagging.fingerprint import Settings, model_settings, path_settings
from dropnet.tagging.folder_tagging import FileCounts
from dropnet.tagging.migration import cluster_settings_of_format_1
from dropnet.tagging.parquet_folder import ParquetFolder, Plan

_CONNECT_SECONDS = 10
_MOST_CORES_PER_GPU = 8
_ADVICE = "Run dropnet on a node of a running cluster, with --ray auto or the head's HOST:PORT."
_MOST_TASKS = 20_000  # The driver keeps an object for each. Beyond it, a task is several parts.


@dataclass(frozen=True)
class ClusterJob:
    inputs: Inputs
    output: ParquetFolder
    model: ModelFolder
    decisions: dict[str, Any]  # `Tagger`'s thresholds, overrides, attributes and all_tags
    device: str
    precision: str
    threads: int | None  # of each worker
    embeddings: bool = False

    def run(
        self, address: str, log: Callable[[str], None], on_progress: Callable[[int, int], None]
    ) -> FileCounts:
        options = dict(self.decisions)
        rule = DecisionRule.choose(self.model.spec, options.pop("thresholds"), **options)
        self.output.check_writable()
        paths = iter(self.inputs)
        if (first := next(paths, None)) is None:
            raise no_images(self.inputs.paths, self.inputs.skipped)
        with connected(address):
            setup = self._setup()
            log(
                f"{self.model.name}: {setup.precision} on {setup.device}, "
                f"{rule.threshold_set} thresholds"
            )
            if plan := self.output.claim(*self._settings(setup, rule)):
                log(f"Going on with the {plan.images:,} images that the first run listed.")
            else:
                log("Listing the images.")
                plan = self.output.plan(chain([first], paths), partial(on_progress, 0))
            counts = self._tag(setup, plan, on_progress)
        self.output.finish(plan, has_errors=counts.failed > 0)
        return counts

    def _tag(self, setup: Setup, plan: Plan, on_progress: Callable[[int, int], None]) -> FileCounts:
        there_before = set(self.output.store.names())
        rows = failed = earlier = 0
        on_progress(0, plan.images)
        for report in _tag_parts(setup, self.output, plan):
            if problem := report.get("problem"):
                raise DropnetError(f"{problem}\nThen repeat the command to go on.")
            rows += report["rows"]
            failed += report["failed"]
            earlier += report["rows"] if report["name"] in there_before else 0
            on_progress(rows, plan.images)
        return FileCounts(rows, failed, earlier)

    def _setup(self) -> Setup:
        """One node chooses the device and precision for all, so that the rows are of one kind."""
        # Ray does not hide a node's GPU from a task, even if the cluster was not given it.
        device = "cpu" if self.device == "auto" and not cores_per_gpu() else self.device
        on_gpu = device != "cpu"
        setup = Setup(
            __version__,
            self.model.name,
            path_text(self.model.location()),
            ray.put(_files_of(self.model)),
            self.decisions,
            device,
            self.precision,
            self.threads or 1,
            str(Path.cwd()),
            self.inputs.sentinel_paths(),
            self.embeddings,
        )
        room_for_workers(setup.threads, on_gpu)
        asking = ray.remote(chosen_runner).options(num_gpus=int(on_gpu))
        device, precision = ray.get(asking.remote(setup))
        threads = self.threads or (1 if device == "cpu" else cores_per_gpu())
        return replace(setup, device=device, precision=precision, threads=threads)

    def _settings(self, setup: Setup, rule: DecisionRule) -> tuple[Settings, Settings]:
        """The job's fingerprint, and the other form in which a folder may have stored it."""
        places = self.inputs.places()
        settings = model_settings(self.model.spec, rule, setup.device, setup.precision)
        settings |= path_settings(*places) | ({"embeddings": True} if self.embeddings else {})
        stored = cluster_settings_of_format_1(settings, self.model.model_hash, rule, *places)
        return settings, stored


def _files_of(model: ModelFolder) -> dict[str, bytes]:
    graphs = {
        file.name: model.graph(precision)
        for precision, file in model.spec.files.items()
        if precision in model.precisions
        and (model.lacks_tower or (model.path / file.name).exists())
    }
    return {SPEC_FILE: (model.path / SPEC_FILE).read_bytes(), **graphs}


def _tag_parts(setup: Setup, output: ParquetFolder, plan: Plan) -> Iterator[dict[str, Any]]:
    """Only counts pass through Ray. Images and rows go straight between workers and storage."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    on_gpu = setup.device != "cpu"
    tasks = min(plan.parts, _MOST_TASKS)
    workers = min(room_for_workers(setup.threads, on_gpu), tasks)
    parts = ray.data.from_items(list(range(plan.parts)), override_num_blocks=tasks)
    counts = parts.map_batches(
        PartTagger,
        fn_constructor_args=(setup, output, plan),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=tasks),
        num_cpus=setup.threads,
        num_gpus=int(on_gpu),
    )
    for batch in counts.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from batch.to_pylist()


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Never starts a cluster: Ray's head asks cloud metadata servers where it is."""
    try:
        if address == "auto":  # This may come from a file that a dead cluster has left behind.
            address = _local_address()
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


def _local_address() -> str:
    """The address that `auto` stands for. Ray tells it before joining only by a private name."""
    try:
        from ray._private.services import get_ray_address_from_environment

        return str(get_ray_address_from_environment("auto", None))
    except (ImportError, TypeError) as error:
        raise DropnetError(
            f"--ray auto does not work with Ray {ray.__version__}. Give the head's HOST:PORT."
        ) from error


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
