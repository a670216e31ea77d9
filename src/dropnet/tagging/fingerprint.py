"""A job's fingerprint: all that decides what its rows hold. It keeps two jobs out of one output."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dropnet.errors import DropnetError
from dropnet.files import path_text, sha256
from dropnet.model.spec import ModelSpec
from dropnet.model.thresholds import DecisionRule

Settings = dict[str, Any]  # as JSON holds them, by the name that an error message gives


def model_settings(spec: ModelSpec, rule: DecisionRule, device: str, precision: str) -> Settings:
    """An entry that is at its default is left out, so that new options keep old jobs equal."""
    default = DecisionRule.choose(spec, rule.threshold_set)
    crop_checks = [spec.crop_attribute, spec.needs_colour, spec.trim_padding]
    optional = {
        "crop checks": any(crop_checks) and crop_checks,
        "attributes": len(rule.attributes) < len(spec.attributes) and rule.attributes,
        "shown tags": rule.shown != default.shown and rule.shown,
    }
    return {
        "model": [[file.sha256 for file in spec.files.values()], spec.attributes],
        "device": device,
        "precision": precision,
        "thresholds": [rule.thresholds, rule.exclusive],
    } | {name: value for name, value in optional.items() if value}


def path_settings(paths: Iterable[Path], urls: Iterable[str] = ()) -> Settings:
    # Both forms: the same words name other files in another folder, and rows show the words.
    named = {(path_text(path), path_text(path.resolve())) for path in paths}
    return {"paths": sha256(repr(sorted(named | {(url, url) for url in urls})).encode())}


def check_same_job(
    output: str, earlier: Mapping[str, Any], settings: Mapping[str, Any], way_out: str
) -> None:
    now = json.loads(json.dumps(settings))
    if differing := [name for name in {**earlier, **now} if earlier.get(name) != now.get(name)]:
        raise DropnetError(
            f"{output} is from a job that differs in: {', '.join(differing)}. "
            f"Choose another output, or {way_out}."
        )
