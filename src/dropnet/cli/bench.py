from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from dropnet.cli.console import console, log, print_json, table
from dropnet.cli.options import AsJson, Cores, Model
from dropnet.errors import DropnetError

if TYPE_CHECKING:
    from dropnet.pipeline import Prepared
    from dropnet.tagger import Tagger
    from dropnet.tagging.bench import Speed

_MOST_FILES = 64


def bench(
    paths: Annotated[
        list[Path] | None, Argument(help="Crops like yours, or folders. Default: the examples.")
    ] = None,
    model: Model = "pedestrian",
    threads: Cores = None,
    seconds: Annotated[float, Option(help="How long each figure is measured.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Measure each back end and precision on this machine, and where the time goes."""
    from dropnet.runners import set_up_back_ends
    from dropnet.runners.batching import usable_cores
    from dropnet.tagger import Tagger
    from dropnet.tagging.bench import Bench

    if not 0 < seconds <= 60:
        raise DropnetError(f"--seconds must be above 0 and at most 60, not {seconds}.")
    default = Tagger(model, threads=threads)
    sample, cores = _sample(default, paths or []), threads or usable_cores()
    back_ends, speeds = set_up_back_ends(default.model), []
    for device, precision in back_ends:
        log(f"Measuring {precision} on {device}.")
        try:
            tagger = Tagger(model, device=device, precision=precision, threads=threads)
            speeds.append(Bench(tagger.pipeline, sample, seconds, cores).speed())
        except DropnetError as error:
            log(f"It does not run. {error}")
    stages = Bench(default.pipeline, sample, seconds).stages()
    if as_json:
        auto = {"device": default.device, "precision": default.precision, "microseconds": stages}
        print_json({"back_ends": speeds, "auto": auto})
    else:
        _print_tables(default, cores, speeds, stages)
    if len(speeds) < len(back_ends):
        raise Exit(1)


def _sample(tagger: "Tagger", paths: list[Path]) -> dict[str, "Prepared"]:
    from dropnet.images.walk import ImageWalk
    from dropnet.model.shipped_files import EXAMPLES
    from dropnet.model.subjects import subject_of

    examples = EXAMPLES / ("faces" if subject_of(tagger.model.spec) == "face" else "people")
    sample = {}
    for path in islice(ImageWalk(paths or [examples]), _MOST_FILES):
        prepared = tagger.pipeline.prepare(path, path)
        if prepared.error:
            log(f"Left out {path}: {prepared.error.message}")
        else:
            sample[path] = prepared
    if not sample:
        raise DropnetError("There are no readable images there.")
    return sample


def _print_tables(
    default: "Tagger", cores: int, speeds: list["Speed"], stages: dict[str, float]
) -> None:
    latencies = ("One file,\nmedian ms", "One file,\n95% ms")
    rates = ("Network,\n1 thread", "Network,\nall cores", "Files to\na file")
    back_ends = table("Device", "Precision", numbers=(*latencies, *rates))
    for speed in speeds:
        times = speed.median_latency_ms, speed.p95_latency_ms
        counts = speed.network_on_one_thread, speed.network_on_all_threads, speed.files_to_file
        cells = [*(f"{time:.2f}" for time in times), *(f"{count:,.0f}" for count in counts)]
        back_ends.add_row(speed.device, speed.precision, *cells)
    steps = table("Step", numbers=("Microseconds a crop", "Share"))
    for name, microseconds in stages.items():
        steps.add_row(name, f"{microseconds:,.0f}", f"{microseconds / sum(stages.values()):.0%}")
    shown = console()
    shown.print(f"Rates are crops a second. Cores: {cores}.", back_ends)
    shown.print(f"Where one thread's time goes, in {default.precision} on {default.device}:", steps)
