"""Descriptions in words, as directions among the tower's image embeddings."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from rich.progress import Progress

from dropnet.arrays import Floats
from dropnet.labelling.classifier import mean_embeddings
from dropnet.labelling.embeddings import Encoder
from dropnet.labelling.prompts import Part, Prompts


def directions(prompts: Prompts, parts: Sequence[Part], cache: Path) -> Mapping[str, Floats]:
    """For each attribute, from its "no" to its "yes", in its own part's place among `parts`.

    The members of a group point away from their mean. None of the constants of `dropnet label` is
    used, since those were fitted on research sets.
    """
    embed, found = Encoder(cache, Progress()).embed_texts, {}
    rivals = {name: group for group in prompts.vocabulary.groups.values() for name in group}
    for name, prompt in prompts.by_attribute.items():
        others = [prompts.by_attribute[each].yes for each in rivals.get(name, ())]
        yes, *no = mean_embeddings([prompt.yes, *(others or [prompt.no or ("a person",)])], embed)
        own = np.zeros((len(parts), len(yes)), np.float32)
        own[parts.index(prompt.part)] = yes - np.mean(no, axis=0)
        found[name] = own.ravel()
    return found
