"""Writes a whole folder, or nothing."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from dropnet.errors import DropnetError
from dropnet.files import PARTIAL_SUFFIX, write_atomically


def check_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise DropnetError(f"{out} exists and is not an empty folder. Choose another --out.")


def write_new_folder(out: Path, files: Mapping[str, bytes]) -> None:
    check_unused(out)
    out = out.resolve()
    partial = out.with_name(out.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(partial / name, content)
        if out.exists():
            out.rmdir()
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
