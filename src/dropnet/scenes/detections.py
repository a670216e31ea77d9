"""Results as the `data` of supervision's `Detections`, which is never imported here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dropnet.results import Result

if TYPE_CHECKING:
    from supervision import Detections


def channel_order(image: object, bgr: bool | None) -> bool:
    """Whether a picture that comes with supervision's detections is BGR. An array must say."""
    if bgr is None and isinstance(image, np.ndarray):
        raise TypeError(
            "supervision's arrays are BGR and dropnet's are RGB, so say which this is: "
            "bgr=True or bgr=False."
        )
    return bool(bgr)


def with_attributes(
    detections: "Detections", results: Sequence[Result], attributes: Sequence[str]
) -> "Detections":
    """Copies `detections`, and adds the results under the column names of a CSV result file."""
    data: dict[str, Any] = {
        "tags": np.array([", ".join(result.tags or ()) for result in results], str),
        "unknown": np.array([", ".join(result.unknown or ()) for result in results], str),
        "withheld": np.array([r.withheld.code if r.withheld else "" for r in results], str),
        "error": np.array([r.error.code if r.error else "" for r in results], str),
    }
    for column, name in enumerate(attributes):
        data[f"tag.{name}"] = np.array([bool(r.vector and r.vector[column]) for r in results], bool)
        data[f"score.{name}"] = np.array([r.scores[name] if r.scores else np.nan for r in results])
    return replace(detections, data={**detections.data, **data})
