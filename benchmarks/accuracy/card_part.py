"""The part of a shipped model's card that gives its test figures."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from crossroad import SHARED, balanced_accuracies, mean_balanced_accuracy
from groups import errors_table
from measuring import Measured, ScoredCopy
from PIL import Image
from suites import UNSEEN

from dropnet.export.card import MEASURED_HEADING, markdown_table, markdown_text
from dropnet.scoring.evaluation import Evaluation, Scored
from dropnet.scoring.metrics import CALIBRATION_BINS, METRIC_TITLES, percent_text

_BANDS = {"under 140": 0, "140 to 199": 140, "200 to 249": 200, "250 or more": 250}
_CHANGES_METHOD = (
    "Each crop got black bars that made it wider, or lost its colour, and was saved as a JPEG."
)
_TITLES = ("Balanced", "Accuracy", "F1")


def with_part(card: str, part: str) -> str:
    """Replaces the card's measured part, or adds it at the end."""
    old = re.search(rf"^{MEASURED_HEADING}$.*?(?=\n^## |\Z)", card, re.MULTILINE | re.DOTALL)
    if old is None:
        return f"{card.rstrip()}\n\n{part}"
    return card[: old.start()] + part + card[old.end() :]


def summary_table(measured: Measured) -> str:
    """The headline means, each under its own threshold set."""
    rows = []
    for name in measured.suite.sets:
        for only in (None, tuple(SHARED)) if UNSEEN in measured.suite.sets else (None,):
            found = measured.figures(name, only)
            count = len(found.by_attribute) - len(found.left_out)
            rows.append(
                [
                    name,
                    f"{count} shared with crossroad-0230" if only else str(count),
                    *(f"{found.means[key][key]:.2f}" for key in METRIC_TITLES),
                    f"{found.mean_calibration_error:.3f}",
                    f"{found.withheld / found.crops:.2%}",
                ]
            )
    return markdown_table(["Set", "Attributes", *_TITLES, "ECE", "Withheld"], rows)


def changes_table(measured: Measured) -> str:
    rows = [
        [measured.copies[folder].title, *map("{:.1%}".format, measured.padded_and_grey(folder))]
        for folder in measured.suite.sampled
    ]
    header = ["A sample of", "Tags kept when padded", "Grey crops that get a colour"]
    return markdown_table(header, rows) if rows else ""


def measured_part(measured: Measured, changes: str, ordinary: str) -> str:
    figures = {name: measured.figures(name) for name in measured.suite.sets}
    file = measured.spec.files[measured.tagger.pipeline.runner.precision]
    sections = [
        MEASURED_HEADING,
        f"Figures of `{file.name}` from `python benchmarks/accuracy`, in percent. Nothing was "
        f"fitted on these crops. {measured.suite.about} A withheld crop has no tags, so it counts "
        "as a negative for every attribute. Means leave out attributes that lack positive or "
        "negative labels.",
        _sets_table(figures),
        "ECE is the expected calibration error, from 0 to 1, in "
        f"{CALIBRATION_BINS} equal bins of score.",
        "### By threshold set",
        _threshold_sets_table(figures),
        "In the tables of attributes, framings and sizes, each metric is under its own set.",
        "### By attribute",
        _attributes_table(figures),
        *(_beside_the_reference(measured) if UNSEEN in figures else ()),
        "### By framing and size",
        "The rows of a table cover the same attributes.",
        *_framings_and_sizes(measured),
        "### By sex and age, as labelled",
        "Under the default thresholds, `f1`. Missed is the share of all positive labels that got "
        "no tag, and false tags the share of all negative ones that got one. Groups differ in "
        "which attributes they have, and these two shares reflect that too. A small group's "
        "figures are rough, and a dash means that the set lacks the labels.",
        errors_table(measured),
        *(["### Ordinary pictures", ordinary] if ordinary else ()),
        *(["### Padded and grey crops", _CHANGES_METHOD, changes] if changes else ()),
    ]
    return "\n\n".join(sections) + "\n"


def _sets_table(figures: Mapping[str, Evaluation]) -> str:
    rows = [
        [
            name,
            f"{found.crops:,}",
            str(len(found.by_attribute) - len(found.left_out)),
            f"{found.withheld:,} ({found.withheld / found.crops:.2%})",
            percent_text(found.mean_calibration_error, decimals=3),
        ]
        for name, found in figures.items()
    ]
    return markdown_table(["Set", "Crops", "Attributes", "Withheld", "Mean ECE"], rows)


def _threshold_sets_table(figures: Mapping[str, Evaluation]) -> str:
    rows = [
        [name, f"`{key}`", *map(percent_text, by_metric.values())]
        for name, found in figures.items()
        for key, by_metric in found.means.items()
    ]
    return markdown_table(["Set", "Thresholds", *METRIC_TITLES.values()], rows)


def _attributes_table(figures: Mapping[str, Evaluation]) -> str:
    def cells(found: Evaluation, name: str) -> list[str]:
        if name in found.left_out:
            return ["-"] * 5
        error = percent_text(found.calibration_errors[name], decimals=3)
        return [f"{found.positives[name]:,}", *_own(found.by_attribute[name]), error]

    header = [title for name in figures for title in (f"{name}: positives", *_TITLES, "ECE")]
    rows = [
        [markdown_text(name), *(cell for found in figures.values() for cell in cells(found, name))]
        for name in next(iter(figures.values())).by_attribute
    ]
    return markdown_table(["Attribute", *header], rows)


def _beside_the_reference(measured: Measured) -> list[str]:
    rows = []
    for name in measured.suite.sets:
        found, theirs = measured.figures(name, tuple(SHARED)), balanced_accuracies(name)
        ours = [found.by_attribute[each]["balanced"]["balanced"] for each in SHARED]
        for model, values in {
            "this": [*ours, found.means["balanced"]["balanced"]],
            "crossroad-0230": [*map(theirs.get, SHARED), mean_balanced_accuracy(name)],
        }.items():
            rows.append([name, model, *(percent_text(value, decimals=1) for value in values)])
    return [
        "### Beside Intel's crossroad-0230",
        "Balanced accuracy on the attributes that both have. This model is under its `balanced` "
        "thresholds, and Intel's at 0.5, with no thresholds fitted for it.",
        markdown_table(["Set", "Model", *SHARED, "Mean"], rows),
    ]


def _framings_and_sizes(measured: Measured) -> Iterator[str]:
    for name in measured.suite.sets:
        if len(copies := measured.copies_of(name)) > 1:
            by_copy = {copy.title: copy.scored for copy in copies}
            yield _comparison(measured, f"Each copy of {name}", by_copy)
    for folder in measured.suite.sampled:
        title = f"A sample of {measured.copies[folder].title}"
        yield _comparison(measured, title, measured.changed_sample(folder))
    if UNSEEN in measured.suite.sets:
        (copy,) = measured.copies_of(UNSEEN)
        yield _comparison(measured, f"{UNSEEN} by its own height", _by_height(copy))
        yield "A crop's own height goes with its camera, so those rows differ in more than size."


def _by_height(copy: ScoredCopy) -> dict[str, Scored]:
    heights = []
    for path in copy.crops.paths:
        with Image.open(path) as image:
            heights.append(image.height)
    bands = np.digitize(heights, list(_BANDS.values())) - 1
    return {
        f"{title} px": copy.scored.take(bands == band)
        for band, title in enumerate(_BANDS)
        if band in bands
    }


def _comparison(measured: Measured, title: str, parts: Mapping[str, Scored]) -> str:
    lacking = {name for part in parts.values() for name in part.figures(measured.rules).left_out}
    common = [name for name in measured.spec.attributes if name not in lacking]
    rows = []
    for label, part in parts.items():
        found = part.figures(measured.rules, common)
        withheld = percent_text(100 * found.withheld / found.crops, decimals=1)
        rows.append([label, f"{found.crops:,}", *_own(found.means), withheld])
    header = [f"{title} ({len(common)} attributes)", "Crops", *_TITLES, "Withheld"]
    return markdown_table(header, rows)


def _own(by_set: Mapping[str, Mapping[str, float]]) -> Sequence[str]:
    return [percent_text(by_set[metric][metric], decimals=1) for metric in METRIC_TITLES]
