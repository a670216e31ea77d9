"""Puts the shipped models into the wheel. DROPNET_OPEN_ONLY=1 takes only the open ones."""

import os
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ShippedModels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        is_open_only = os.environ.get("DROPNET_OPEN_ONLY", "") not in ("", "0")
        for folder in Path(self.root, "models").glob("*-open" if is_open_only else "*"):
            build_data["force_include"][str(folder)] = f"dropnet/shipped/models/{folder.name}"
