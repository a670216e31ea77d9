"""The bento's entry point. The package and its models travel in the wheel beside it."""

import os
from pathlib import Path

from bentoml.images import Image

from dropnet import DropnetError, __version__
from dropnet.serve.service import create_service
from dropnet.serve.settings import Settings

WHEEL = f"wheels/dropnet-{__version__}-py3-none-any.whl"

if not (Path(__file__).parent / WHEEL).is_file():
    raise DropnetError("Build the wheel first: pip wheel --no-deps --wheel-dir serve/wheels .")

# BentoML drops a wheel's extras, so a second line asks for them. The first one satisfies it.
packages = f"./{WHEEL}", f"dropnet[serve]=={__version__}"
image = Image(lock_python_packages=False).build_include("wheels")
image.commands.clear()  # BentoML would install a compiler and git, and every package has a wheel.
service = create_service(Settings.read(os.environ), image=image.python_packages(*packages))
