"""Measures the tracks and the crossings of `--detect` against true tracks.

python benchmarks/tracking.py VIDEO GT.txt [--detector WHERE] [--line NAME=X,Y,X,Y]...

GT.txt is in MOT's format. Every frame is looked at. A box is a person's at an IoU of 0.5, and
every track counts, also a withheld one and one of somebody whom GT.txt leaves out. The default
lines suit vtest.avi, which is PETS 2009's sequence S2.L1.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from dropnet import Result, Tagger
from dropnet.images.boxes import intersections
from dropnet.results import Crossing, results_of
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.scenes.video import Video
from dropnet.scenes.video_tagger import VideoTagger
from dropnet.scenes.zones import Crossings, ZoneAndLines

LINES = ("west=250,0,250,576", "east=600,0,600,576", "across=0,280,768,280")

Boxes = dict[int, dict[int, list[int]]]  # by frame, and then by track


def read_truth(path: Path) -> Boxes:
    truth: Boxes = defaultdict(dict)
    for frame, person, x, y, width, height in np.loadtxt(path, delimiter=",", usecols=range(6)):
        corners = np.array([x, y, x + width, y + height]) - 1
        truth[int(frame)][int(person)] = corners.round().astype(int).tolist()
    return truth


def follow(path: str, models: SceneModels) -> tuple[list[Result], Boxes, dict[int, float]]:
    """The tracks' records, their boxes, and each frame's time."""
    tagger, records, boxes, times = VideoTagger(models, path), [], {}, {}
    for frame in Video(path):
        tagger.step(frame.pixels(), frame.number, frame.time)
        records += results_of(batch for batch, _ in tagger.ended())
        boxes[frame.number] = {r.track.id: r.box for r in results_of(tagger.in_view()) if r.track}
        times[frame.number] = frame.time
    tagger.finish()
    return records + results_of(batch for batch, _ in tagger.ended()), boxes, times


def people_in(box: list[int], people: dict[int, list[int]]) -> list[int]:
    boxes = np.array([box, *people.values()], float)
    shared = intersections(boxes, boxes)
    overlaps = shared[0] / (shared[0, 0] + shared.diagonal() - shared[0])
    return [person for person, overlap in zip(people, overlaps[1:], strict=True) if overlap >= 0.5]


def shared_frames(found: Boxes, truth: Boxes, frames: list[int]) -> Counter:
    return Counter(
        (track, person)
        for frame in frames
        for track, box in found[frame].items()
        for person in people_in(box, truth[frame])
    )


def idf1(found: Boxes, truth: Boxes, frames: list[int]) -> float:
    """Ristani et al. 2016: the F1 of boxes, when each person may have only one track."""
    shared = shared_frames(found, truth, frames)
    counts = np.zeros(np.max([*shared], axis=0) + 1)
    for pair, count in shared.items():
        counts[pair] = count
    right = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return 2 * right / sum(len(found[frame]) + len(truth[frame]) for frame in frames)


def true_crossings(truth: Boxes, times: dict[int, float], lines: dict) -> list[Crossing]:
    people: dict[int, Crossings] = defaultdict(lambda: Crossings(lines))
    for frame, time in times.items():
        for person, box in truth[frame].items():
            people[person].step(box, time)
    return [crossing for person in people.values() for crossing in person.found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video")
    parser.add_argument("truth", type=Path)
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--detector")
    parser.add_argument("--min-confidence", type=float)
    parser.add_argument("--line", action="append")
    options = parser.parse_args()

    named = (line.split("=") for line in options.line or LINES)
    marked = ZoneAndLines(lines={name: ends.split(",") for name, ends in named})
    scenes = SceneTagger(
        Tagger(options.model), options.detector, min_confidence=options.min_confidence
    )
    records, found, times = follow(options.video, SceneModels([scenes], marked))
    truth, frames = read_truth(options.truth), list(times)
    ours = [crossing for record in records for crossing in record.track.crossings or ()]
    true = true_crossings(truth, times, marked.lines)

    print(f"| Frames | IDF1 | Tracks / people | {' | '.join(marked.lines)} |")
    print("|---" + "|--:" * (2 + len(marked.lines)) + "|")
    for part in (frames[: len(frames) // 2], frames[len(frames) // 2 :], frames):
        first, last = times[part[0]], times[part[-1]]
        tracks, people = ({n for frame in part for n in own[frame]} for own in (found, truth))
        counts = [Counter(c.line for c in own if first <= c.time <= last) for own in (ours, true)]
        cells = [f"{idf1(found, truth, part):.2f}", f"{len(tracks)} / {len(people)}"]
        cells += [f"{counts[0][line]} / {counts[1][line]}" for line in marked.lines]
        print(f"| {part[0]} to {part[-1]} | {' | '.join(cells)} |")

    by_count = reversed(shared_frames(found, truth, frames).most_common())
    owners = dict(pair for pair, _ in by_count)  # The person with the most frames comes last.
    owned = [record for record in records if record.track.id in owners]
    right = sum(owners[r.track.id] in people_in(r.box, truth[r.frame]) for r in owned)
    print(f"\nThe best crop shows the track's own person in {right} of {len(owned)} tracks.")
    print(f"Withheld: {sum(bool(record.withheld) for record in records)} of {len(records)}.")


if __name__ == "__main__":
    main()
