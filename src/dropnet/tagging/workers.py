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
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

import cv2
import numpy as np

from dropnet.arrays import Crops
from dropnet.errors import DropnetError
from dropnet.files import path_text
from dropnet.results import Reason
from dropnet.runners.base import GPU_BATCH_SIZE
from dropnet.runners.batching import map_in_order
from dropnet.tagger import Tagger

Done = TypeVar("Done")

CAN_FORK = sys.platform == "linux"  # macOS's libraries do not survive a fork, and Windows has none.
_FIRST_TASK, _LARGEST_TASK = 8, 512  # in files
_TASK_SECONDS = 0.2
_TASKS_AHEAD = 4  # for each worker, which keep it busy while the parent waits for the disk
_WAITING_FOR_GPU = 2  # further workers, so that no core idles while its worker waits for scores
_MOST_DEATHS = 32  # on single files in a row
_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # More than a batch's records, which hold no cycles.
_RUNNERS = ("runner", "feature_runner")
_PR_SET_PDEATHSIG = 1
_FORKING = threading.Lock()  # A worker must not inherit the far end of another one's socket.

_OUT_OF_MEMORY = Reason("out_of_memory", "The process that read it was killed: memory ran out.")
_CRASH = Reason("decoder_crashed", "It crashes the process that reads it.")


class Workers(Generic[Done]):
    """Runs `work` on lists of paths, in up to `cores` processes.

    A worker that dies is replaced, and its paths are tried again one by one. For a file that
    kills a worker on its own, the result is that of `lost`.
    """

    def __init__(
        self,
        taggers: list[Tagger],
        work: Callable[[list[str]], Iterable[Done]],
        lost: Callable[[str, Reason], Iterable[Done]],
        cores: int,
    ) -> None:
        self._taggers, self._work, self._lost = taggers, work, lost
        on_gpu = any(tagger.device != "cpu" for tagger in taggers)
        self._most = cores + _WAITING_FOR_GPU * on_gpu
        self._idle: SimpleQueue[_Worker] = SimpleQueue()
        self._task_size, self._deaths = _FIRST_TASK, 0

    def map(self, paths: Iterable[str]) -> Iterator[Done]:
        """Yields the results in the order of the paths, in constant memory."""
        rest = iter(paths)
        first = list(islice(rest, self._most * _FIRST_TASK))
        count, rest = math.ceil(len(first) / _FIRST_TASK), chain(first, rest)
        tasks = iter(lambda: list(islice(rest, self._task_size)), [])
        try:
            for _ in range(count):
                self._idle.put(_Worker(self._taggers, self._work))
            # One thread waits on each worker. There are two at least, to run beside this one.
            finished = map_in_order(self._run, tasks, max(count, 2), ahead=_TASKS_AHEAD)
            with closing(finished):  # type: ignore[type-var]
                yield from chain.from_iterable(finished)
        finally:
            while not self._idle.empty():
                self._idle.get().stop()

    def _run(self, paths: list[str]) -> list[Done]:
        worker = self._idle.get()
        try:
            done: list[Done] = worker.run(paths)
            fitting = math.ceil(len(paths) * _TASK_SECONDS / worker.seconds)
        except _Died:
            return [item for path in paths for item in self._run_alone(worker, path)]
        finally:
            self._idle.put(worker)
        # A power of two, which the network's batches divide.
        self._task_size = min(2 ** (fitting.bit_length() - 1), _LARGEST_TASK)
        return done

    def _run_alone(self, worker: "_Worker", path: str) -> Iterable[Done]:
        try:
            done: list[Done] = worker.run([path])
        except _Died as death:
            self._deaths += 1
            if self._deaths > _MOST_DEATHS:
                raise DropnetError(
                    f"The worker processes keep dying, last on {path_text(path)}. Check the "
                    "machine's memory, or repeat the command with a lower --threads."
                ) from None
            return self._lost(path, _OUT_OF_MEMORY if death.args[0] == -signal.SIGKILL else _CRASH)
        self._deaths = 0
        return done


class _Died(Exception):
    """A worker has ended. The argument is its exit code."""


class _Worker:
    """One forked process, and the socket to it. A dead process is replaced at the next task."""

    def __init__(self, taggers: list[Tagger], work: Callable[[list[str]], Iterable[Any]]) -> None:
        self._taggers, self._work = taggers, work
        self._pid = 0
        self._channel: io.BufferedRWPair
        # What the last task took without the GPU's time, so that a busy GPU shrinks no batches.
        self.seconds = 0.0
        self._crops = _SharedCrops(taggers)
        self._fork()

    def run(self, paths: list[str]) -> Any:
        """Has the worker do a task, and meanwhile runs the GPU for it."""
        if not self._pid:
            self._fork()
        self.seconds = 0.0
        try:
            kind, content = self._exchange(paths)
            while kind == "crops":
                index, name, place = content
                runner = getattr(self._taggers[index], name)
                kind, content = self._exchange(runner(self._crops.at(*place)))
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
            # Freeing a GPU's runner here would call a driver that did not survive the fork.
            self._inherited = [dict(vars(tagger)) for tagger in self._taggers]
            for index, tagger in enumerate(self._taggers):
                tagger.threads = 1
                if tagger.device == "cpu":
                    continue
                tagger.batch_memory = partial(self._crops.at, 0)
                for name in _RUNNERS:
                    setattr(tagger, name, partial(self._run_in_parent, index, name))
            paths = pickle.load(self._channel) if os.getppid() == parent else []
            while paths:
                try:
                    reply: tuple[str, object] = "done", list(self._work(paths))
                except (DropnetError, OSError) as error:
                    reply = "error", error
                except Exception:
                    reply = "error", RuntimeError(f"A worker failed.\n{traceback.format_exc()}")
                paths = self._exchange(reply)
        finally:
            os._exit(1)

    def _run_in_parent(self, index: int, name: str, crops: Crops) -> Any:
        """Takes the place of a GPU's runner. `Tagger` gives it at most `batch_size` crops."""
        return self._exchange(("crops", (index, name, self._crops.share(crops))))


class _SharedCrops:
    """Memory that a worker shares with its parent. Without a GPU it is never touched.

    The worker decodes each batch straight into the first half. Other crops go through the second.
    """

    def __init__(self, taggers: list[Tagger]) -> None:
        count = max(GPU_BATCH_SIZE, *(tagger.batch_size for tagger in taggers))
        sizes = [tagger.model.spec.input_size for tagger in taggers]
        self._half = count * 3 * max(size.height * size.width for size in sizes)
        self._bytes = np.frombuffer(mmap.mmap(-1, 2 * self._half), np.uint8)

    def at(self, start: int, shape: tuple[int, ...]) -> Crops:
        return self._bytes[start : start + math.prod(shape)].reshape(shape)

    def share(self, crops: Crops) -> tuple[int, tuple[int, ...]]:
        """Where the parent finds these crops, as the arguments of `at`."""
        if crops.flags.c_contiguous and np.may_share_memory(crops, self._bytes):
            return crops.ctypes.data - self._bytes.ctypes.data, crops.shape
        self.at(self._half, crops.shape)[:] = crops
        return self._half, crops.shape
