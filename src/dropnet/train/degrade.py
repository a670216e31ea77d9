"""What a poor camera does to a crop: few pixels, blur, dim light with grain, and JPEG."""

import cv2
import numpy as np
from numpy.random import Generator

from dropnet.arrays import Crops, Pixels


def degrade(crops: Crops, share: float, draws: Generator) -> Crops:
    """Changes `share` of the crops, each in some of these ways."""
    crops = np.array(crops)
    for row in np.flatnonzero(draws.random(len(crops)) < share):
        crops[row] = _degraded(crops[row], draws)
    return crops


def _degraded(crop: Pixels, draws: Generator) -> Pixels:
    height, width, _ = crop.shape
    scale = min(draws.uniform(0.35, 1.3), 1)
    small = cv2.resize(crop, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if draws.random() < 0.25:
        small = cv2.GaussianBlur(small, (5, 5), draws.uniform(0.3, 1.2), sigmaY=0.5)
    if draws.random() < 0.3:
        # Not so dim that white would pass for grey beside its surroundings.
        grain = draws.integers(-6, 7, small.shape, np.int16)
        small = cv2.addWeighted(small, draws.uniform(0.6, 1), grain, 1, 0, dtype=cv2.CV_8U)
    if draws.random() < 0.5:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(draws.integers(25, 80))]
        jpeg = cv2.imencode(".jpg", small[:, :, ::-1], quality)[1]
        small = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))[:, :, ::-1]
    return np.asarray(cv2.resize(small, (width, height)), np.uint8)
