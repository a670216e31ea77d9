"""Measures `--detect` on a video or a folder of photos, and how steady a track's tags are.

python benchmarks/video.py speed PATH [--model pedestrian] [--detector WHERE]
python benchmarks/video.py memory VIDEO [--repeats 3]
python benchmarks/video.py flicker VIDEO

`flicker` takes its ids from the `trackers` package.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from dropnet import Tagger, TrackTagger
from dropnet.scenes.tracks import USUAL_SAMPLING
from dropnet.scenes.video import Video


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    records: list[dict]


def run(path: Path, options: argparse.Namespace) -> Run:
    """Runs the whole command, with its start. Every frame of a video is looked at."""
    command = [sys.executable, "-m", "dropnet", "tag", str(path), "-m", options.model, "--detect"]
    command += ["--detector", options.detector] if options.detector else []
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out.jsonl")
        command += ["--fps", "1000", "-o", str(output)]
        started = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.perf_counter() - started
        if status:
            sys.exit(f"This failed: {' '.join(command)}")
        records = [r for r in map(json.loads, output.read_text().splitlines()) if "box" in r]
    memory = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Run(seconds, usage.ru_utime + usage.ru_stime, memory, records)


def length_of(path: Path) -> int:
    return len(list(path.iterdir())) if path.is_dir() else sum(1 for _ in Video(str(path)))


def speed(options: argparse.Namespace) -> None:
    runs = [run(options.path, options) for _ in range(options.rounds)]
    seconds, cpu = np.min([each[:2] for each in runs], axis=0)
    count = length_of(options.path)
    print("| Pictures | Records | A second | CPU-ms each |\n|--:|--:|--:|--:|")
    records = len(runs[0].records)
    print(f"| {count:,} | {records:,} | {count / seconds:.1f} | {1000 * cpu / count:.1f} |")


def write_repeated(video: Path, repeats: int, target: Path) -> None:
    """Copies the compressed frames, so that decoding costs the same."""
    with av.open(target, "w") as output:
        stream, shift = None, 0
        for _ in range(repeats):
            with av.open(video) as source:
                original = source.streams.video[0]
                stream = stream or output.add_stream_from_template(original)
                for packet in source.demux(original):
                    if packet.size:
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = stream
                        output.mux(packet)
                shift += original.duration


def memory(options: argparse.Namespace) -> None:
    print("| Frames | Peak memory |\n|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        longer = Path(scratch, "longer").with_suffix(options.path.suffix)
        write_repeated(options.path, options.repeats, longer)
        for video in (options.path, longer):
            print(f"| {length_of(video):,} | {run(video, options).megabytes:.0f} MB |")


def flicker(options: argparse.Namespace) -> None:
    import supervision as sv
    from trackers import ByteTrackTracker

    tagger = Tagger(options.model, detector=options.detector, all_tags=True)
    tracks, tracker = TrackTagger(tagger), ByteTrackTracker(frame_rate=10)
    seen, changes, last, counted = Counter(), Counter(), {}, 0
    for frame in Video(str(options.path)):
        pixels = frame.pixels()
        xyxy, confidence = tagger.scenes.detect(pixels, 0.1)
        found = sv.Detections(xyxy, confidence=confidence, class_id=np.zeros(len(xyxy), int))
        found = tracker.update(found)
        found = found[found.tracker_id >= 0]
        seen.update(found.tracker_id.tolist())
        counted += sum(
            seen[track] > USUAL_SAMPLING.settled_crops for track in found.tracker_id.tolist()
        )
        ways = {
            "Single crops": tagger.tag_boxes(pixels, found) if len(found) else [],
            "Pooled": tracks.update(pixels, found, bgr=False),
        }
        for way, results in ways.items():
            for track, result in zip(found.tracker_id.tolist(), results, strict=True):
                changes[way] += (
                    seen[track] > USUAL_SAMPLING.settled_crops and result.tags != last[way, track]
                )
                last[way, track] = result.tags
    print(f"| {counted:,} boxes of {len(seen)} tracks | Any tag changed |\n|---|--:|")
    for way, count in changes.items():
        print(f"| {way} | {count / counted:.1%} |")


def main() -> None:
    parts = {part.__name__: part for part in (speed, memory, flicker)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("path", type=Path)
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--detector")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
