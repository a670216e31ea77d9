"""Labels for `head_visible` and `legs_visible`, which no public set has.

People in photographs are model-labelled, by the size of their face in the crop. Crops of whole
people are cut or covered at random, so that their labels are known.
"""

import cv2
import numpy as np
from numpy.random import Generator

from dropnet.arrays import Pixels
from dropnet.scenes.detectors import Detector

Gates = tuple[float, float]  # whether the head and the legs show: 1, 0, or NaN for unknown

# In heights of the face, from its top. An adult's hips lie at about 5, and the knees at about 7.
_ABOVE_THE_HIPS, _BELOW_THE_KNEES = 3.8, 7.5


def by_face(crop: Pixels, faces: Detector) -> Gates:
    """Only a lone face at the top of the crop is surely this person's."""
    found = faces.network(crop, faces.min_confidence).xyxy
    if len(found) != 1:
        return np.nan, np.nan
    [[_, top, _, bottom]] = found
    if top > 0.25 * len(crop):
        return np.nan, np.nan
    length = (len(crop) - top) / (bottom - top)
    return 1, 0 if length < _ABOVE_THE_HIPS else 1 if length > _BELOW_THE_KNEES else np.nan


def cut_or_covered(person: Pixels, cover: Pixels, draws: Generator) -> tuple[Pixels, Gates]:
    """Hides the head or the legs of a whole, upright person, or hides too little to matter."""
    head, legs = draws.random() > 0.15, draws.random() > 0.35
    top = 0 if head else draws.uniform(0.2, 0.35)
    if legs:
        bottom = min(draws.uniform(0.75, 1.4), 1)
    else:
        bottom = draws.uniform(0.25 if head else 0.48, 0.5)
    height, width, _ = person.shape
    first, last = round(top * height), round(bottom * height)
    view, cover = person.copy(), cv2.resize(cover, (width, height))
    if draws.random() < 0.3:
        # A detector's box ends soon after the person does.
        end = round(min(bottom * draws.uniform(1.1, 2.2), 1) * height)
        view[:first], view[last:] = cover[:first], cover[last:]
        view = view[:end]
    else:
        view = view[first:last]
    if draws.random() < 0.15:  # Something at one side hides neither.
        side = round(draws.uniform(0.1, 0.3) * width)
        columns = slice(side) if draws.random() < 0.5 else slice(-side, None)
        view[:, columns] = cover[: len(view), columns]
    return view, (float(head), float(legs))
