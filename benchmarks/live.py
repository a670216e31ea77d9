"""Watches a looped RTSP stream, restarts its server twice, and reports lag and memory.

python benchmarks/live.py VIDEO [--minutes 30] [--rate 5] [--detector WHERE]

It needs `mediamtx` on the PATH, and Linux. Each frame carries its number as a row of black and
white squares. The lag runs from when a frame is published until its records are ready.
"""

import argparse
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import av
import cv2
import numpy as np

from dropnet import Tagger
from dropnet.scenes.live import LiveFrames, tag_live
from dropnet.scenes.scene import SceneModels, SceneTagger
from dropnet.scenes.video import Video
from dropnet.scenes.video_tagger import DEFAULT_FPS, VideoTagger

sys.path.append(str(Path(__file__).parents[1] / "tests/scenes"))
from rtsp_server import RtspServer

WIDTH, HEIGHT, BITS, SQUARE = 384, 288, 12, 8
PARTS, DOWN_SECONDS = 6, 3


def write_numbered(video: Path, rate: int, target: Path) -> None:
    with av.open(target, "w") as file:
        options = {"g": str(rate), "bf": "0", "preset": "veryfast"}
        stream = file.add_stream("h264", rate, options, width=WIDTH, height=HEIGHT)
        number = 0
        for frame in Video(str(video)):
            if frame.time * rate >= number and number < 2**BITS:
                pixels = cv2.resize(frame.pixels(), (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
                bits = (number >> np.arange(BITS)) & 1
                pixels[:SQUARE, : BITS * SQUARE] = 255 * bits.repeat(SQUARE)[:, None]
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
                number += 1
        file.mux(stream.encode())


def number_in(pixels: np.ndarray) -> int:
    bits = pixels[SQUARE // 2, SQUARE // 2 : BITS * SQUARE : SQUARE, 0] > 127
    return int(bits @ 2 ** np.arange(BITS))


def megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=int, default=5)
    parser.add_argument("--model", default="pedestrian")
    parser.add_argument("--detector")
    options = parser.parse_args()
    seconds = 60 * options.minutes
    models = SceneModels([SceneTagger(Tagger(options.model), options.detector)])
    lags, records, memory = [[] for _ in range(PARTS)], [0] * PARTS, [0.0] * PARTS
    restarts, recoveries = [], []

    with tempfile.TemporaryDirectory() as scratch:
        write_numbered(options.video, options.rate, Path(scratch, "loop.mp4"))
        with RtspServer(Path(scratch, "loop.mp4"), options.rate, scratch) as server:
            frames, started = LiveFrames(server.url, DEFAULT_FPS), time.monotonic()

            def part() -> int:
                return min(int((time.monotonic() - started) / seconds * PARTS), PARTS - 1)

            def restart_twice() -> None:
                for third in (1, 2, 3):
                    time.sleep(started + third * seconds / 3 - time.monotonic())
                    if third < 3:
                        server.stop()
                        time.sleep(DOWN_SECONDS)
                        server.start()
                        restarts.append(time.monotonic())
                frames.stop()

            def timed_frames():
                for frame in frames:
                    yield frame  # The next one is asked for once this one's records are out.
                    if frame:
                        now = time.monotonic()
                        lags[part()].append(now - server.sent[number_in(frame.pixels())])
                        recoveries.extend(now - moment for moment in restarts[len(recoveries) :])

            threading.Thread(target=restart_twice, daemon=True).start()
            for results in tag_live(timed_frames(), VideoTagger(models, frames.name)):
                records[part()] += len(results)
                memory[part()] = max(memory[part()], megabytes())

    print("| Minutes | Frames | Records | Median lag | Longest lag | Over 1 s | Most memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for index, own in enumerate(lags):
        span = f"{index * options.minutes / PARTS:g} to {(index + 1) * options.minutes / PARTS:g}"
        lag = f"{1000 * np.median(own):.0f} ms | {1000 * max(own):.0f} ms" if own else " | "
        counts, late = f"{len(own):,} | {records[index]:,}", sum(each > 1 for each in own)
        print(f"| {span} | {counts} | {lag} | {late} | {memory[index]:.1f} MB |")
    print(f"\nSeconds from each restart to the next frame: {np.round(recoveries, 1).tolist()}")


if __name__ == "__main__":
    main()
