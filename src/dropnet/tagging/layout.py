"""Which columns a result file has, and what it says about the models that wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import Struct

from dropnet.files import path_text

if TYPE_CHECKING:
    from dropnet.pipeline import Pipeline


class ModelInfo(Struct, frozen=True):
    name: str
    hash: str
    path: str  # what `-m` takes: a shipped model's name, or an absolute folder
    precision: str
    attributes: tuple[str, ...]  # in the order of `vector`
    marks: dict[str, tuple[str, ...]]  # by attribute

    @classmethod
    def of(cls, pipeline: "Pipeline") -> "ModelInfo":
        model, names = pipeline.model, pipeline.rule.attributes
        marks = model.spec.marks
        chosen = {name: tuple(map(str, marks[name])) for name in names if marks.get(name)}
        name, path = path_text(model.name), path_text(model.location())
        return cls(name, model.model_hash, path, pipeline.runner.precision, names, chosen)

    def unreliable(self) -> list[str]:
        """The attributes that are marked as unreliable, or worse."""
        return [name for name, marks in self.marks.items() if {"unreliable", "unusable"} & {*marks}]


@dataclass(frozen=True)
class ResultLayout:
    attributes: tuple[str, ...]
    models: tuple[ModelInfo, ...] = ()
    has_boxes: bool = False  # whether a table gets the columns that place a crop
    has_embeddings: bool = False
    has_crossings: bool = False
    further: tuple[str, ...] = ()  # the fields of `Place` that only some jobs fill

    @classmethod
    def of(
        cls,
        pipelines: Sequence["Pipeline"],
        *,
        has_boxes: bool = False,
        has_crossings: bool = False,
        further: tuple[str, ...] = (),
    ) -> "ResultLayout":
        """The attributes of all models. A name that they share stands at its last place."""
        backwards = [name for pipeline in pipelines for name in pipeline.rule.attributes][::-1]
        attributes, models = tuple(dict.fromkeys(backwards))[::-1], map(ModelInfo.of, pipelines)
        has_embeddings = bool(pipelines[0].feature_runner)
        return cls(attributes, tuple(models), has_boxes, has_embeddings, has_crossings, further)

    @property
    def has_several_models(self) -> bool:
        return len(self.models) > 1
