"""The chart of accuracy against balanced accuracy, as the thresholds move."""

import io
import json
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measuring import Measured
from suites import CELEBA, MARKET

from dropnet.files import write_atomically
from dropnet.model.thresholds import DecisionRule
from dropnet.scoring.calibration import logit
from dropnet.scoring.metrics import Confusion

# Balanced accuracy and accuracy, at one operating point. On Market-1501 the paper prints a
# balanced accuracy of 81.13, with 50 for the attribute that has no test positives. Its accuracy
# includes that attribute.
PAPER = {MARKET: (82.2, 93.81), CELEBA: (89.18, 91.70)}

Points = dict[str, list[tuple[float, float]]]  # balanced accuracy and accuracy, by what they show

_STEPS = np.linspace(-0.25, 1.25, 31)  # 0 is the `balanced` set, and 1 the `accuracy` set.
_TITLES = {
    MARKET: "Market-1501's test part\n(our model saw more data than the paper's)",
    CELEBA: "CelebA's test images in our copies\n(the paper's point is on all of CelebA)",
}
_MARKERS = {"balanced": "o", "f1": "s", "accuracy": "^"}
_OURS, _PAPERS = "#0b6e5f", "#b45309"


def points(measured: Measured, name: str) -> Points:
    scored, rules = measured.pooled(name), measured.rules

    def point(rule: DecisionRule) -> tuple[float, float]:
        counts = Confusion.count(scored.tags(rule), scored.labels)
        return round(counts.mean("balanced"), 2), round(counts.mean("accuracy"), 2)

    start, end = (
        logit(np.clip(list(rules[key].thresholds.values()), 1e-5, 1 - 1e-5))
        for key in ("balanced", "accuracy")
    )
    curve = []
    for moved in 1 / (1 + np.exp(-(start + _STEPS[:, None] * (end - start)))):
        thresholds = dict(zip(measured.spec.attributes, moved, strict=True))
        curve.append(point(DecisionRule.of(measured.spec, "balanced", thresholds)))
    return {"curve": curve} | {key: [point(rule)] for key, rule in rules.items()}


def write_chart(chart: Path, measured: Measured) -> None:
    """Redraws this model's panel. The other's points are kept in a JSON file beside the chart."""
    kept = chart.with_suffix(".json")
    panels = json.loads(kept.read_text(encoding="utf-8")) if kept.exists() else {}
    panels |= {name: points(measured, name) for name in measured.suite.sets if name in PAPER}
    names = [name for name in PAPER if name in panels]
    lines = (f"{json.dumps(name)}: {json.dumps(panels[name])}" for name in names)
    write_atomically(kept, ("{\n" + ",\n".join(lines) + "\n}\n").encode())

    figure, drawing = Figure(figsize=(4.8 * len(names), 4.6), layout="constrained"), io.BytesIO()
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        _draw(axes, name, panels[name])
    with matplotlib.rc_context({"svg.hashsalt": "tradeoff", "svg.fonttype": "none"}):
        figure.savefig(drawing, format="svg", metadata={"Date": None, "Creator": None})
    write_atomically(chart, drawing.getvalue())


def _draw(axes: Axes, name: str, panel: Points) -> None:
    def mark(label: str, point: tuple[float, float], marker: str, colour: str) -> None:
        axes.plot(*point, marker, color=colour, label=f"{label}: {point[0]:.1f}, {point[1]:.1f}")

    axes.plot(*np.transpose(panel["curve"]), color=_OURS, label="each attribute decided alone")
    for key, marker in _MARKERS.items():
        mark(f"our {key} set", panel[key][0], marker, _OURS)
    mark("the paper", PAPER[name], "D", _PAPERS)
    axes.set_title(_TITLES[name], fontsize=10)
    axes.set(xlabel="Mean balanced accuracy (%)", ylabel="Mean accuracy (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left", fontsize=9, frameon=False)
