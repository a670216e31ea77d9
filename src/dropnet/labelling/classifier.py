"""From embeddings to labels: zero-shot scores, a refit to corrections, and what to ask next.

The constants were fitted on PETA and Market-1501, as docs/benchmarks.md describes.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

from dropnet.arrays import Decisions, Floats, Indices, Labels, Scores
from dropnet.labelling.embeddings import EmbeddedCrops
from dropnet.labelling.prompts import BANDS, Part, Prompts
from dropnet.model.spec import Vocabulary

EmbedTexts = Callable[[Sequence[str]], Floats]

_TEMPLATES = ("a photo of {}", "a low resolution cctv image of {}")
_ANYONE = ("a person",)
# An attribute is looked for in the part whose example is nearest to its description.
_THINGS: dict[Part, tuple[str, ...]] = {
    "head": ("hair", "a hat", "glasses", "a face", "a beard", "a helmet"),
    "upper": ("a shirt", "a jacket", "a top", "sleeves", "a backpack", "a vest"),
    "middle": ("a bag", "something in the hands"),
    "lower": ("trousers", "a skirt", "shorts", "jeans"),
    "feet": ("shoes", "boots", "sandals"),
}
_PART_EXAMPLES: dict[str, Part] = {
    **{f"a person with {thing}": part for part, things in _THINGS.items() for thing in things},
    **dict.fromkeys(("a man", "a woman", "a child", "an old person", "a person walking"), "whole"),
}
_CROPS = ("a close-up of a face", "a portrait")
_SCENES = (
    *("people", "a group of people", "a street scene"),
    *("a wide view of a place", "a room", "a landscape"),
)
_LEAST_ASPECT_RATIO = 1.5  # of a standing person. A face has no such parts.

# Platt scaling of the difference between two cosine similarities.
_SLOPE = 62.0
_OFFSET_AGAINST_ANYONE = -1.77
_OFFSET_AGAINST_OWN_WORDS = -0.69
# The prior variance of a refit's change to the offset, the slope and the direction.
_PRIOR_VARIANCES = (1.0, 0.1, 3.0)

# A class's threshold is its median score, within these bounds. So a class that SigLIP is seldom
# sure of still gets labels (class-balanced pseudo-labelling).
_POSITIVE_THRESHOLDS, _NEGATIVE_THRESHOLDS = (0.5, 0.65), (0.15, 0.25)
_POOL, _CANDIDATES = 2000, 400


@dataclass(frozen=True)
class Classifier:
    """One attribute's Bayesian logistic regression, whose prior mean is the zero-shot score."""

    part: Part
    embeddings: Floats  # [N, D], of that part
    prior: Floats  # [N], logits

    def refit(self, corrections: Labels) -> Floats:
        """Returns the logits [N] under the most probable weights. corrections: [N]."""
        rows = np.flatnonzero(~np.isnan(corrections))
        if not len(rows):
            return self.prior
        features = self._features()
        known, prior, labels = features[rows].astype(float), self.prior[rows], corrections[rows]

        def loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
            logits = prior + known @ weights
            loss = (np.logaddexp(0, logits) - labels * logits).sum() + weights @ weights / 2
            return loss, known.T @ (expit(logits) - labels) + weights

        fit = minimize(loss_and_gradient, np.zeros(known.shape[1]), jac=True, method="L-BFGS-B")
        logits: Floats = self.prior + features @ fit.x.astype(np.float32)
        return logits

    def most_informative(
        self, logits: Floats, corrections: Labels, count: int, among: Decisions | bool = True
    ) -> Indices:
        """Chooses the crops whose labels would teach most, the best first (active learning).

        Each choice most reduces the posterior variance over the doubtful crops, under a Laplace
        approximation and given the choices before it. So lookalikes are not asked about twice.
        """
        curvature = expit(logits) * expit(-logits)
        unasked = np.flatnonzero(np.isnan(corrections) & among)
        pool = np.random.default_rng(0).permutation(unasked)[: max(_POOL, count)]
        rows = pool[np.argsort(-curvature[pool], kind="stable")[: max(_CANDIDATES, count)]]
        features, known = self._features(), ~np.isnan(corrections)
        precision = (features[known].T * curvature[known]) @ features[known]
        precision += np.eye(len(precision), dtype=precision.dtype)
        covariance = features[rows] @ np.linalg.solve(precision, features[rows].T)
        weights = curvature[rows]
        chosen: list[int] = []
        for _ in range(min(count, len(rows))):
            shrinkage = weights / (1 + weights * covariance.diagonal())
            gains = shrinkage * (covariance**2 @ weights)
            gains[chosen] = -1
            chosen.append(best := int(gains.argmax()))
            covariance -= np.outer(shrinkage[best] * covariance[best], covariance[best])
        return rows[chosen]

    def _features(self) -> Floats:
        """Returns [N, 2 + D], scaled so that each weight has a standard normal prior."""
        features = np.ones((len(self.prior), 2 + self.embeddings.shape[1]), np.float32)
        features[:, 1], features[:, 2:] = self.prior, self.embeddings
        features[:, 1:] -= features[:, 1:].mean(axis=0)
        spread = np.einsum("nd,nd->n", features[:, 2:], features[:, 2:]).mean()
        offset, slope, direction = _PRIOR_VARIANCES
        features[:, :2] *= np.sqrt([offset, slope])
        features[:, 2:] *= np.sqrt(direction / max(spread, 1e-6))
        return features


def zero_shot(prompts: Prompts, crops: EmbeddedCrops, embed: EmbedTexts) -> list[Classifier]:
    """Returns a classifier for each attribute, from its words alone."""
    parts = _choose_parts(prompts, crops, embed)
    by_part = dict(zip(BANDS, crops.embeddings.swapaxes(0, 1), strict=True))
    logits = {}
    for name, prompt in prompts.by_attribute.items():
        yes, no = mean_embeddings([prompt.yes, prompt.no or _ANYONE], embed)
        offset = _OFFSET_AGAINST_OWN_WORDS if prompt.no else _OFFSET_AGAINST_ANYONE
        offset *= -1 if prompt.common else 1  # The offsets suit an attribute that most lack.
        logits[name] = _SLOPE * (by_part[parts[name]].astype(np.float32) @ (yes - no)) + offset
    for group, members in prompts.vocabulary.groups.items():
        # A softmax over the members, and over "none of them" where that is possible.
        none = [] if group in prompts.exhaustive else [np.zeros(len(crops.paths), np.float32)]
        logits |= {
            name: logits[name]
            - logsumexp([*none, *(logits[other] for other in members if other != name)], axis=0)
            for name in members
        }
    return [Classifier(parts[name], by_part[parts[name]], logits[name]) for name in logits]


def scene_share(crops: EmbeddedCrops, embed: EmbedTexts) -> float:
    """The fraction of the pictures that are no standing person, and are nearer to a scene."""
    whole = crops.embeddings[:, 0].astype(np.float32)
    crop, scene = (
        (whole @ mean_embeddings([[text] for text in texts], embed).T).max(axis=1)
        for texts in (_CROPS, _SCENES)
    )
    return float(np.mean((scene > crop) & (crops.aspect_ratios < _LEAST_ASPECT_RATIO)))


def texts_of(prompts: Prompts) -> list[str]:
    """Returns the texts for the user's own words, to embed and so to check before any crop."""
    words = (text for each in prompts.by_attribute.values() for text in (*each.yes, *each.no))
    return _in_templates(list(words))


def decide(
    scores: Scores, corrections: Labels, vocabulary: Vocabulary, exhaustive: Container[str] = ()
) -> Labels:
    """Returns the corrections and the confident scores as labels. The rest stay unknown."""
    labels = np.full(scores.shape, np.nan, np.float32)
    for column, own in zip(labels.T, scores.T, strict=True):
        if (likely := own[own > 0.5]).size:
            column[own >= np.clip(np.median(likely), *_POSITIVE_THRESHOLDS)] = 1
        if (unlikely := own[own < 0.5]).size:
            column[own <= np.clip(np.median(unlikely), *_NEGATIVE_THRESHOLDS)] = 0
    corrected = ~np.isnan(corrections)
    labels[corrected] = corrections[corrected]
    for group, members in vocabulary.groups.items():
        columns = [vocabulary.attributes.index(name) for name in members]
        # The best positive rules out the others, and a correction beats any score.
        claims = np.where(labels[:, columns] == 1, (scores + corrected)[:, columns], -1)
        rows = np.flatnonzero(claims.max(axis=1) >= 0)
        labels[rows[:, None], columns] = np.eye(len(columns))[claims[rows].argmax(axis=1)]
        if group in exhaustive:  # One is true, so the model's noes cannot all be right.
            doubted = (labels[:, columns] == 0).all(axis=1, keepdims=True) & ~corrected[:, columns]
            labels[:, columns] = np.where(doubted, np.nan, labels[:, columns])
    return labels


def _choose_parts(prompts: Prompts, crops: EmbeddedCrops, embed: EmbedTexts) -> dict[str, Part]:
    given = {name: prompt.part for name, prompt in prompts.by_attribute.items() if prompt.part}
    guessed: dict[str, Part] = {name: "whole" for name in prompts.by_attribute if name not in given}
    if guessed and np.median(crops.aspect_ratios) >= _LEAST_ASPECT_RATIO:
        examples = mean_embeddings([[text] for text in _PART_EXAMPLES], embed)
        wanted = mean_embeddings([prompts.by_attribute[name].yes for name in guessed], embed)
        centre = examples.mean(axis=0)
        nearest = ((wanted - centre) @ _unit_length(examples - centre).T).argmax(axis=1)
        parts = list(_PART_EXAMPLES.values())
        guessed = {name: parts[index] for name, index in zip(guessed, nearest, strict=True)}
    for members in prompts.vocabulary.groups.values():  # Rivals are compared in one place.
        (commonest, _), *_ = Counter((guessed | given)[name] for name in members).most_common()
        guessed |= dict.fromkeys(members, commonest)
    return guessed | given


def mean_embeddings(descriptions: Sequence[Sequence[str]], embed: EmbedTexts) -> Floats:
    """Returns [N, D]: for each list of descriptions, the mean over it and the templates."""
    texts = [_in_templates(each) for each in descriptions]
    embeddings = embed([text for each in texts for text in each])
    pieces = np.split(embeddings, np.cumsum([len(each) for each in texts])[:-1])
    return _unit_length(np.array([piece.mean(axis=0) for piece in pieces]))


def _in_templates(descriptions: Sequence[str]) -> list[str]:
    return [template.format(words) for words in descriptions for template in _TEMPLATES]


def _unit_length(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-9)
    return unit
