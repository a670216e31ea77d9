"""Opens a public data set's files, and translates its attributes into ours."""

import faulthandler
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dropnet.arrays import Labels
from dropnet.data.labelled import vocabulary_of
from dropnet.data.names import snake_case
from dropnet.errors import DropnetError, needs_extra
from dropnet.images.walk import ImageWalk
from dropnet.model.spec import Vocabulary

_COLOURS = "Black Blue Brown Green Grey Orange Pink Purple Red White Yellow"


def label_file(folder: Path, pattern: str) -> Path | None:
    """Finds a file in the folder itself, or one level down."""
    found = [*sorted(folder.glob(pattern)), *sorted(folder.glob(f"*/{pattern}"))]
    return found[0] if found else None


@contextmanager
def matlab_file(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the variables of a v5 or v7.3 file. Any error in the block counts as damage."""
    with needs_extra("train"):
        from pymatreader import read_mat
    try:
        yield _read_apart(read_mat, path)
    except DropnetError:
        raise
    except Exception as error:  # The MATLAB readers raise many types on damaged data.
        raise DropnetError(f"{path} is damaged ({error!r}). Download it again.") from error


def _read_apart(read: Callable[[Path], dict[str, Any]], path: Path) -> dict[str, Any]:
    """Reads in a child process where that is cheap, since damage can crash SciPy's parser."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return read(path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _limit_resources) as child:
        return child.submit(read, path).result()


def _limit_resources() -> None:
    """A damaged length could else ask for all memory."""
    import resource

    faulthandler.disable()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = {resource.RLIMIT_AS: in_use + 2**31, resource.RLIMIT_CPU: 120, resource.RLIMIT_CORE: 0}
    for kind, most in limits.items():
        soft, hard = resource.getrlimit(kind)
        resource.setrlimit(
            kind, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard)
        )


def among(values: Any, allowed: Sequence[int] = (0, 1)) -> Labels:
    """Returns a MATLAB array of labels. Raises `ValueError` if it holds any other value."""
    if not np.isin(values, allowed).all():
        raise ValueError(f"a label is none of {list(allowed)}")
    return np.asarray(values, np.float32)


def images_in(folder: Path, places: Sequence[str]) -> dict[str, Path]:
    """Returns the images by their names under `places`. The first place to hold a name counts."""
    images: dict[str, Path] = {}
    for place in (folder / name for name in places if (folder / name).is_dir()):
        for path in map(Path, ImageWalk([place])):
            images.setdefault("/".join(path.parts[len(place.parts) :]), path)
    return images


def coverage_note(labels: Path, held: int, labelled: int, expected: Path) -> tuple[str, ...]:
    """Says so if only some of the images are there, and refuses a folder that has none."""
    if not held:
        raise DropnetError(f"No image that {labels} names is there. Expected one like {expected}.")
    if held == labelled:
        return ()
    return (f"The folder holds {held:,} of the {labelled:,} images that {labels.name} labels.",)


class Translation:
    """Turns a set's attributes into ours. The rest keep their names, in snake case."""

    def __init__(self, names: Sequence[str], labels: Labels) -> None:
        self._own = dict(zip(names, labels.T, strict=True))
        self._ours: dict[str, Labels] = {}
        self._taken: set[str] = set()
        self._groups: dict[str, list[str]] = {}

    def rename(self, names: Mapping[str, str]) -> None:
        """Takes over attributes unchanged. `names` maps their names to ours."""
        for theirs, ours in names.items():
            if theirs in self._own:
                self._ours[ours] = self._own[theirs]
                self._taken.add(theirs)

    def opposite(self, theirs: str, ours: str) -> None:
        self._ours[ours] = 1 - self._own[theirs]
        self._taken.add(theirs)

    def infer(self, ours: str, yes: Sequence[str], no: Sequence[str]) -> None:
        """Derives an attribute from two lists. It is unknown if both or neither has a 1."""
        pro, con = (np.any([self._own[name] == 1 for name in side], axis=0) for side in (yes, no))
        self._ours[ours] = np.where(pro == con, np.nan, pro).astype(np.float32)

    def drop(self, *theirs: str) -> None:
        self._taken.update(theirs)

    def group(self, group: str, names: Mapping[str, str]) -> None:
        """Makes an exclusive group. Where several members are positive, those become unknown."""
        self.rename(names)
        members = [ours for theirs, ours in names.items() if theirs in self._own]
        several = sum(self._ours[name] == 1 for name in members) > 1
        for name in members:
            column = self._ours[name]
            self._ours[name] = np.where(several & (column == 1), np.float32("nan"), column)
        self._groups[group] = members

    def colours(self, group: str, prefix: str, *more: str) -> None:
        colours = [*_COLOURS.split(), *more]
        ours = (f"{group}_{colour.lower().replace('grey', 'gray')}" for colour in colours)
        self.group(group, dict(zip((prefix + colour for colour in colours), ours, strict=True)))

    def result(self) -> tuple[Vocabulary, Labels]:
        rest = {snake_case(name): c for name, c in self._own.items() if name not in self._taken}
        columns = self._ours | rest
        return vocabulary_of(list(columns), self._groups), np.stack(list(columns.values()), axis=1)


def own_names(*names: str) -> dict[str, str]:
    return {name: snake_case(name) for name in names}
