"""Worker processes, with which one job uses every core. Threads would queue for the GIL.

Workers are forked once the model is loaded, like those of PyTorch's DataLoader, so they start in
milliseconds and share its memory. A GPU stays with the parent, which scores their crops for them.
"""

import ctypes
import gc
import io
import math
import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import cv2
import numpy as np

from dropnet.arrays import Crops, Scores
from dropnet.errors import DropnetError
from dropnet.pipeline import Pipeline
from dropnet.results import Reason
from dropnet.runners.base import Runner
from dropnet.runners.batching import map_in_order

File = TypeVar("File")
Done = TypeVar("Done")

CAN_FORK = sys.platform == "linux"  # macOS's libraries do not survive a fork, and Windows has none.
_FIRST_TASK, _LARGEST_TASK = 8, 512  # in files
_TASK_SECONDS = 0.2
_TASKS_AHEAD = 4  # for each worker, which keep it busy while the parent waits for the disk
_WAITING_FOR_GPU = 2  # further workers, so that no core idles while its worker waits for scores
_MOST_DEATHS = 32  # on single files in a row
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # More than a batch's records, which hold no cycles.
_PR_SET_PDEATHSIG = 1
_FORKING = threading.Lock()  # A worker must not inherit the far end of another one's socket.

# Any other signal comes from outside, and says nothing about the file that was being read.
_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL", "SIGTRAP")
_OUT_OF_MEMORY = Reason("out_of_memory", "The process that read it was killed: memory ran out.")
_CRASH = Reason("decoder_crashed", "It crashes the process that reads it.")


class Workers(Generic[File, Done]):
    """Runs `work` on lists of files, in up to `cores` processes, each with its own pipelines.

    A worker that dies is replaced, and its files are tried again one by one. For a file that
    kills a worker on its own, the result is that of `lost`.
    """

    def __init__(
        self,
        pipelines: Sequence[Pipeline],
        work: Callable[[Sequence[Pipeline], list[File]], Iterable[Done]],
        lost: Callable[[File, Reason], Iterable[Done]],
        cores: int,
    ) -> None:
        self._pipelines, self._work, self._lost = pipelines, work, lost
        on_gpu = any(pipeline.runner.device != "cpu" for pipeline in pipelines)
        self._most = cores + _WAITING_FOR_GPU * on_gpu
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._task_size, self._deaths = _FIRST_TASK, 0

    def map(self, files: Iterable[File]) -> Iterator[Done]:
        """Yields the results in the order of the files, in constant memory."""
        rest = iter(files)
        first = list(islice(rest, self._most * _FIRST_TASK))
        count, rest = math.ceil(len(first) / _FIRST_TASK), chain(first, rest)
        tasks = iter(lambda: list(islice(rest, self._task_size)), [])
        try:
            for _ in range(count):
                self._idle.put(_Worker(self._pipelines, self._work))
            # One thread waits on each worker. There are two at least, to run beside this one.
            finished = map_in_order(self._run, tasks, max(count, 2), ahead=_TASKS_AHEAD)
            with closing(finished):  # type: ignore[type-var]
                yield from chain.from_iterable(finished)
        finally:
            while not self._idle.empty():
                self._idle.get().stop()

    def _run(self, files: list[File]) -> list[Done]:
        worker = self._idle.get()
        try:
            done: list[Done] = worker.run(files)
            fitting = math.ceil(len(files) * _TASK_SECONDS / worker.seconds)
        except _Died:
            return [item for file in files for item in self._run_alone(worker, file)]
        finally:
            self._idle.put(worker)
        # A power of two, which the network's batches divide.
        self._task_size = min(2 ** (fitting.bit_length() - 1), _LARGEST_TASK)
        return done

    def _run_alone(self, worker: "_Worker", file: File) -> Iterable[Done]:
        while self._deaths < _MOST_DEATHS:
            try:
                done: list[Done] = worker.run([file])
            except _Died as death:
                self._deaths += 1
                if reason := death.reason():
                    return self._lost(file, reason)
            else:
                self._deaths = 0
                return done
        raise DropnetError(
            "The worker processes keep dying. Check the machine's memory, or repeat the command "
            "with a lower --threads."
        )


class _Died(Exception):
    """A worker has ended. The argument is its exit code."""

    def reason(self) -> Reason | None:
        """What to record for the file that it was reading, unless someone else ended it."""
        (code,) = self.args
        if code == -signal.SIGKILL:
            return _OUT_OF_MEMORY
        crashed = code >= 0 or -code in (signal.Signals[name] for name in _CRASH_SIGNALS)
        return _CRASH if crashed else None


class _Worker:
    """One forked process, and the socket to it. A dead process is replaced at the next task."""

    def __init__(self, pipelines: Sequence[Pipeline], work: Callable[..., Iterable[Any]]) -> None:
        self._pipelines, self._work = pipelines, work
        self._runners = [r for p in pipelines for r in (p.runner, p.feature_runner) if r]
        self._pid = 0
        self._channel: io.BufferedRWPair
        # What the last task took without the GPU's time, so that a busy GPU shrinks no batches.
        self.seconds = 0.0
        # A batch of crops on its way to a GPU. Without one, this memory is never touched.
        sizes = [(each.runner.batch_size, each.model.spec.input_size) for each in pipelines]
        most = max(3 * count * size.height * size.width for count, size in sizes)
        self._shared = np.frombuffer(mmap.mmap(-1, most), np.uint8)
        self._fork()

    def run(self, files: list[Any]) -> Any:
        """Has the worker do a task, and meanwhile runs the GPU for it."""
        if not self._pid:
            self._fork()
        self.seconds = 0.0
        try:
            kind, content = self._exchange(files)
            while kind == "crops":
                index, shape = content
                kind, content = self._exchange(self._runners[index](self._shared_crops(shape)))
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise _Died(self.stop()) from None
        except BaseException:
            self.stop()
            raise
        if kind == "error":
            raise content
        return content

    def stop(self) -> int:
        """Ends the process, and gives its exit code."""
        pid, self._pid = self._pid, 0
        if not pid:
            return 0
        os.kill(pid, signal.SIGKILL)
        with suppress(OSError):
            self._channel.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _fork(self) -> None:
        parent = os.getpid()
        with _FORKING, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the parent's other threads
            ours, theirs = socket.socketpair()
            with ours, theirs:
                self._pid = os.fork()
                self._channel = (ours if self._pid else theirs).makefile("rwb")
        if not self._pid:
            self._serve(parent)

    def _exchange(self, message: object) -> Any:
        started = time.perf_counter()
        pickle.dump(message, self._channel, pickle.HIGHEST_PROTOCOL)
        self._channel.flush()
        answer = pickle.load(self._channel)
        self.seconds += time.perf_counter() - started
        return answer

    def _serve(self, parent: int) -> NoReturn:
        """The child's whole life. It never returns into the parent's code, nor cleans up for it."""
        try:
            gc.freeze()  # Keeps the parent's objects from being finalised, or their pages copied.
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            cv2.setNumThreads(0)
            # The parent's pipelines stay alive, since a GPU's driver has not survived the fork.
            pipelines = list(map(self._own_pipeline, self._pipelines))
            files = pickle.load(self._channel) if os.getppid() == parent else []
            while files:
                try:
                    reply: tuple[str, object] = "done", list(self._work(pipelines, files))
                except (DropnetError, OSError) as error:
                    reply = "error", error
                except Exception:
                    reply = "error", RuntimeError(f"A worker failed.\n{traceback.format_exc()}")
                files = self._exchange(reply)
        finally:
            os._exit(1)

    def _own_pipeline(self, parents: Pipeline) -> Pipeline:
        def own(runner: Runner) -> Runner:
            if runner.device == "cpu":
                return runner
            score = partial(self._score_in_parent, self._runners.index(runner))
            return _ParentsRunner(runner.device, runner.precision, runner.batch_size, score)

        features = parents.feature_runner and own(parents.feature_runner)
        return replace(parents, runner=own(parents.runner), feature_runner=features, threads=1)

    def _score_in_parent(self, runner: int, crops: Crops) -> Any:
        self._shared_crops(crops.shape)[:] = crops
        return self._exchange(("crops", (runner, crops.shape)))

    def _shared_crops(self, shape: tuple[int, ...]) -> Crops:
        return self._shared[: math.prod(shape)].reshape(shape)


@dataclass
class _ParentsRunner:
    """A GPU's runner as a worker sees it. A pipeline gives it at most `batch_size` crops."""

    device: str
    precision: str
    batch_size: int
    score: Callable[[Crops], Scores]

    def __call__(self, crops: Crops) -> Scores:
        return self.score(crops)
