"""Measures `dropnet label` on PA-100K: mean AUC from words alone, and after corrections.

    python benchmarks/labelling.py PA100K_FOLDER --cache embeddings.sqlite

The corrections are the data set's true answers to the review page's first questions. They come
from one half of the crops, and the AUC from the other half, both ways round. Neighbouring crops
often show one person, so the halves are ranges, with a gap between them.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from dropnet.cli.console import console, progress_bar, table
from dropnet.data import read_data_set
from dropnet.labelling.classifier import zero_shot
from dropnet.labelling.embeddings import Encoder
from dropnet.labelling.prompts import Prompt, Prompts, read_prompts
from dropnet.model.spec import Vocabulary

GAP = 50
QUESTIONS = 50
SHIPPED = read_prompts("pedestrian").by_attribute


def wearing(*garments):
    return tuple(f"a person wearing {garment}" for garment in garments)


# No prompt here was chosen or changed by its result on PA-100K.
PROMPTS = {
    **{
        name: SHIPPED[name]
        for name in (
            *("female", "short_sleeves", "short_lower", "pants"),
            *("hat", "backpack", "bag", "handbag", "glasses"),
        )
    },
    **{view: SHIPPED[f"facing_{view}"] for view in ("front", "side", "back")},
    "age_less_18": SHIPPED["child"],
    "age_18_60": Prompt(
        ("an adult", "a man", "a woman"), ("a child", "an elderly person"), "whole"
    ),
    "age_over_60": SHIPPED["senior"],
    "long_sleeve": Prompt(SHIPPED["short_sleeves"].no, SHIPPED["short_sleeves"].yes, "upper"),
    "hold_objects_in_front": Prompt(
        ("a person holding something in their arms", "a person carrying a box"), (), "middle"
    ),
    "upper_stride": Prompt(wearing("a striped shirt"), wearing("a plain shirt"), "upper"),
    "upper_logo": Prompt(
        wearing("a shirt with a logo", "a graphic t-shirt"), wearing("a plain shirt"), "upper"
    ),
    "upper_plaid": Prompt(
        wearing("a plaid shirt", "a checked shirt"), wearing("a plain shirt"), "upper"
    ),
    "upper_splice": Prompt(
        wearing("a colour-block top", "a two-tone jacket"), wearing("a plain top"), "upper"
    ),
    "lower_stripe": Prompt(wearing("striped trousers"), wearing("plain trousers"), "lower"),
    "lower_pattern": Prompt(
        wearing("patterned trousers", "a floral skirt"),
        wearing("plain trousers", "a plain skirt"),
        "lower",
    ),
    "long_coat": Prompt(wearing("a long coat"), (), "middle"),
    "shorts": Prompt(wearing("shorts"), wearing("long trousers", "a skirt"), "lower"),
    "boots": Prompt(wearing("boots"), wearing("shoes"), "feet"),
}
VIEW = {"view": ("front", "side", "back")}


def held_out_aucs(classifier, truth):
    """Returns the AUC without and with corrections, as means over the halves with both classes."""
    rows, middle = np.arange(len(truth)), len(truth) // 2
    halves = rows[: middle - GAP // 2], rows[middle + GAP // 2 :]
    found = []
    for asked, tested in (halves, halves[::-1]):
        if len(set(truth[tested])) < 2:
            continue
        own = replace(
            classifier, embeddings=classifier.embeddings[asked], prior=classifier.prior[asked]
        )
        answers = np.full(len(truth), np.nan, np.float32)
        questions = asked[own.most_informative(own.prior, answers[asked], QUESTIONS)]
        answers[questions] = truth[questions]
        both = classifier.prior, classifier.refit(answers)
        found.append([roc_auc_score(truth[tested], logits[tested]) for logits in both])
    return np.mean(found, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="PA-100K's folder")
    parser.add_argument("--cache", type=Path, required=True, help="a file for the embeddings")
    parser.add_argument("--crops", type=int, default=2000, help="the first so many")
    options = parser.parse_args()
    crops = read_data_set(options.data).train
    crops = crops.take(np.arange(min(options.crops, len(crops))))
    truths = crops.labels_for(list(PROMPTS)).T
    # As with --attribute: one description, no opposite, and the part chosen from the words.
    one_line = {name: Prompt(prompt.yes[:1]) for name, prompt in PROMPTS.items()}
    vocabulary = Vocabulary(tuple(PROMPTS), VIEW)
    with progress_bar() as progress:
        encoder = Encoder(options.cache, progress)
        embedded = encoder.embed_crops(crops.paths)
        if embedded.failed:
            raise SystemExit(f"{min(embedded.failed)} cannot be read.")
        plain, full = (
            zero_shot(Prompts(vocabulary, each, frozenset(VIEW)), embedded, encoder.embed_texts)
            for each in (one_line, PROMPTS)
        )
    figures = 100 * np.array(
        [
            [
                roc_auc_score(truth, short.prior),
                roc_auc_score(truth, classifier.prior),
                *held_out_aucs(classifier, truth),
            ]
            for truth, short, classifier in zip(truths, plain, full, strict=True)
        ]
    )
    titles = ("One line", "Prompts file", "Halves: no labels", f"Halves: {QUESTIONS} corrections")
    shown = table("Attribute", numbers=("Positives", *titles))
    for name, truth, row in zip(PROMPTS, truths, figures, strict=True):
        shown.add_row(name, f"{truth.sum():.0f}", *(f"{auc:.1f}" for auc in row))
    shown.add_row("Mean AUC", "", *(f"{auc:.1f}" for auc in figures.mean(axis=0)))
    console().print(shown)


if __name__ == "__main__":
    main()
