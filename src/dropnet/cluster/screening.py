"""Finds the images that end the process which reads them, by having a spare one read each first."""

import multiprocessing
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from dropnet.errors import DropnetError, ImageError
from dropnet.images import load_crop
from dropnet.results import Reason
from dropnet.spec import InputSize

Fetched = str | bytes | Reason  # An image's path, its content, or why there is neither.

_FATAL = Reason("unreadable_image", "It crashes the decoder, or takes all of the node's memory.")


def screened(images: Iterable[Fetched], size: InputSize) -> Iterator[Fetched]:
    """The same images, with a reason in place of each such one."""
    rest = iter(images)
    while True:
        with _spare_reader(size) as reader:
            for image in rest:
                if not isinstance(image, Reason) and not _survives(reader, image):
                    yield _FATAL
                    break
                yield image
            else:
                return


@contextmanager
def _spare_reader(size: InputSize) -> Iterator[Connection]:
    """On a bare pipe, since a pool's process would outlive a worker that is killed."""
    ours, theirs = multiprocessing.Pipe()
    spawning = multiprocessing.get_context("spawn")
    process = spawning.Process(target=_read_all, args=(theirs, size), daemon=True)
    with ours:
        with theirs:
            process.start()
        if not _survives(ours, b""):  # Else every image would get the blame.
            raise DropnetError("A process that checks the images does not start.")
        yield ours
    process.join()


def _survives(reader: Connection, image: str | bytes) -> bool:
    try:
        reader.send(image)
        reader.recv()
    except (EOFError, ConnectionError):
        return False
    return True


def _read_all(worker: Connection, size: InputSize) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            with suppress(ImageError):
                load_crop(worker.recv(), size)
            worker.send(None)
