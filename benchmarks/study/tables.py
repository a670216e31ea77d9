"""Writes the study's results between the markers of docs/study.md."""

import re
from pathlib import Path
from statistics import mean

import plan

RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs/study.md"
METRICS = ("balanced", "accuracy", "f1")
TITLES = ("Balanced accuracy", "Accuracy", "F1")

PARTS = (
    "nothing",
    "best epoch",
    "memorisation bias",
    "running mean",
    "pooled rates",
    "exclusive groups",
)

# Balanced accuracy / accuracy. Tables IV and VI, on Market-1501.
PAPER_LOSSES = {
    "drop": "81.13 / 93.81",
    "ce": "71.06 / 91.89",
    "moon": "78.36 / -",
    "cost": "76.03 / -",
    "downsample": "74.53 / -",
    "oversample": "76.69 / -",
    "ghm": "74.41 / -",
    "gce": "78.58 / 93.17",
    "scn": "69.16 / 89.96",
}
# Tables VIII and IX, on DukeMTMC, in the order of plan.DROP_SETTINGS.
PAPER_SETTINGS = (
    "74.83 / 90.05",
    "77.13 / 91.24",
    "75.40 / 90.26",
    "69.52 / 89.76",
    "75.53 / 89.86",
    "75.94 / 88.64",
    "76.03 / 89.49",
    "75.32 / 87.13",
)
# Table X, in the order of plan.BACKBONES.
PAPER_BACKBONES = ("75.90 / 81.32", "80.01 / 83.30")


def with_tables(page: str, results: dict[str, dict[str, float]]) -> str:
    def figure(trials, key, decimals=1):
        values = [results[trial.name][key] for trial in trials if trial.name in results]
        if len(values) < len(trials):
            return "not run"
        spread = f" ({min(values):.{decimals}f} to {max(values):.{decimals}f})"
        return f"{mean(values):.{decimals}f}" + (spread if values[1:] else "")

    def several(trials, *keys):
        return " / ".join(figure(trials, key) for key in keys)

    def ablated(trials, part):
        f1, noise = (
            figure(trials, f"audit without {part}", 3),
            figure(trials, f"noise without {part}"),
        )
        return f"{f1} / {noise}"

    def beside_paper(table, paper):
        header = ["", "At 0.5", "Fitted thresholds", "The paper"]
        return [header] + [
            [name, several(t, "raw_balanced", "raw_accuracy"), several(t, *METRICS[:2]), theirs]
            for (name, t), theirs in zip(table.items(), paper, strict=True)
        ]

    def by_loss(table, *columns):
        return [["Loss", *columns]] + [
            [f"`{loss}`", *(several([trial], "balanced", "f1") for trial in trials)]
            for loss, trials in table.items()
        ]

    *_, cross_entropy = plan.MAIN.values()
    trusting = [figure(cross_entropy, f"trusting_{key}") for key in METRICS]
    finders = ("audit", "cleanlab", "disagreement")
    noisy = {name: t for name, t in (plan.MAIN | plan.OVERFITTED).items() if t[0].noise}
    tables = {
        "main": [
            ["", *TITLES],
            *([name, *(figure(t, key) for key in METRICS)] for name, t in plan.MAIN.items()),
            ["The same, with thresholds that trust the labels", *trusting],
        ],
        "audit": [
            ["Run", "`audit`", "cleanlab", "Disagreement", "Estimated noise, %"],
            *(
                [name, *(figure(t, key, 3) for key in finders), figure(t, "estimated_noise")]
                for name, t in noisy.items()
            ),
        ],
        "ablation": [
            ["Without", *noisy],
            *([part, *(ablated(trials, part) for trials in noisy.values())] for part in PARTS),
        ],
        "losses": by_loss(plan.EVERY_LOSS, "Published labels", "20% flipped"),
        "losses beside the paper": beside_paper(
            {f"`{loss}`": plan.EVERY_LOSS[loss][:1] for loss in PAPER_LOSSES}, PAPER_LOSSES.values()
        ),
        "mistakes": by_loss(plan.REAL_MISTAKES, "20% flipped by person", "40% of positives missed"),
        "settings": beside_paper(plan.DROP_SETTINGS, PAPER_SETTINGS),
        "backbones": beside_paper(plan.BACKBONES, PAPER_BACKBONES),
        "verification": [
            ["Attribute vectors from", "Pairs judged right, %"],
            *([name, figure(t, "verification")] for name, t in plan.VERIFICATION.items()),
        ],
    }

    def rewritten(marked: re.Match[str]) -> str:
        header, *rows = tables[marked[1]]
        rule = ["---", *["--:"] * len(header[1:])]
        lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"<!-- table: {marked[1]} -->\n{lines}"

    return re.sub(r"<!-- table: (.+) -->\n(?:\|.*\n)*", rewritten, page)
