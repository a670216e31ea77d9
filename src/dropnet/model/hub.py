"""Fetches files from the Hugging Face Hub."""

import logging
from contextlib import suppress
from pathlib import Path

from dropnet.errors import DropnetError, first_line, needs_extra


def hub_file(
    repository: str, name: str, revision: str | None, *, extra: str, advice: str, notice: str = ""
) -> Path:
    """Once the file is here, the hub is not asked again.

    `notice` is logged before a download, and `advice` ends the error if that fails.
    """
    with needs_extra(extra):
        from huggingface_hub import hf_hub_download

    with suppress(FileNotFoundError, ValueError):
        return Path(hf_hub_download(repository, name, revision=revision, local_files_only=True))
    if notice:
        logging.getLogger("dropnet").warning(notice)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The client passes on the errors of its HTTP library.
        raise DropnetError(
            f"{name} of {repository} cannot be fetched from the Hugging Face Hub "
            f"({first_line(error.__cause__ or error)}). {advice}"
        ) from error
