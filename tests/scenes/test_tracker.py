import numpy as np
import pytest
from scenes.drawn import BLUE, RED, frame

from dropnet import TrackTagger


def ids_of(tagger, frames, fps=10, scale=1):
    """The track ids that each colour had. A frame is a list of x and colour, the nearest last."""
    tracks, ids = TrackTagger(tagger, fps=fps), {RED: set(), BLUE: set()}
    for people in frames:
        pixels = frame(*((x, 9, colour) for x, colour in people))
        boxes = scale * np.array([[x, 9, x + 32, 73] for x, _ in people])
        results = tracks.update(pixels.repeat(scale, 0).repeat(scale, 1), boxes)
        for (_, colour), result in zip(people, results, strict=True):
            ids[colour] |= {result.track.id} if result.track else set()
    return ids[RED], ids[BLUE]


@pytest.mark.parametrize("scale", [1, 4])
def test_two_who_meet_unseen_and_turn_back_keep_their_ids(plain_tagger, scale):
    """By their motion alone, they would have passed each other."""
    nearing = [[(20 + 4 * n, RED), (200 - 4 * n, BLUE)] for n in range(18)]
    frames = nearing + [[]] * 10 + nearing[::-1]
    assert ids_of(plain_tagger, frames, scale=scale) == ({1}, {2})


@pytest.mark.parametrize(("seconds", "ids"), [(2.5, {1}), (3.5, {1, 2})])
def test_a_track_is_joined_only_across_a_few_seconds(plain_tagger, seconds, ids):
    standing = [[(100, RED)]] * 12
    assert ids_of(plain_tagger, standing + [[]] * int(10 * seconds) + standing)[0] == ids


def test_someone_else_does_not_take_over_a_hidden_persons_track(plain_tagger):
    frames = [[(100, RED)]] * 12 + [[]] * 12 + [[(100, BLUE)]] * 12
    assert ids_of(plain_tagger, frames) == ({1}, {2})


def test_whoever_comes_in_where_a_lookalike_left_is_someone_else(plain_tagger):
    leaving = [[(x, RED)] for x in range(104, 225, 8)]
    assert ids_of(plain_tagger, leaving + [[]] * 15 + leaving[::-1])[0] == {1, 2}


@pytest.mark.parametrize("fps", [1, 2, 30])
def test_walkers_are_followed_at_any_frame_rate(plain_tagger, fps):
    steps = [round(50 * n / fps) for n in range(3 * fps)]  # Their boxes do not overlap at 1.
    frames = [[(step, RED), (70 + step, BLUE)] for step in steps]
    assert ids_of(plain_tagger, frames, fps) == ({1}, {2})
