"""The loaded models, with the batcher and the monitor that they share."""

from collections.abc import Mapping

from dropnet.batching import usual_threads
from dropnet.errors import DropnetError, unknown_name
from dropnet.serve.batcher import Batcher
from dropnet.serve.documents import Model, Prediction
from dropnet.serve.monitor import Monitor
from dropnet.serve.refusal import STATUS, Refusal
from dropnet.serve.settings import Settings
from dropnet.serve.uploads import Upload
from dropnet.shipped_files import shipped_models
from dropnet.tagger import Tagger
from dropnet.thresholds import DecisionRule


class ServedModels:
    def __init__(self, settings: Settings) -> None:
        """Loads each model and runs it once. Raises `DropnetError` if one does not work."""
        self.limits = settings.limits
        self.taggers: dict[str, Tagger] = {}
        for model in settings.models or shipped_models():
            tagger = Tagger(model, device=settings.device, precision=settings.precision)
            if (other := self.taggers.setdefault(tagger.model.name, tagger)) is not tagger:
                raise DropnetError(
                    f"{other.model.path} and {tagger.model.path} would both be served as "
                    f"{tagger.model.name!r}. Rename one folder."
                )
        if not self.taggers:
            raise DropnetError("This install has no shipped models. Name a model folder with -m.")
        self.monitor = Monitor({name: tagger.attributes for name, tagger in self.taggers.items()})
        self.batcher = Batcher(settings.threads or usual_threads(), self.limits, self.monitor)

    def find(self, name: str) -> Tagger:
        if name not in self.taggers:
            raise Refusal("unknown_model", str(unknown_name("model", name, self.taggers)))
        return self.taggers[name]

    async def predict(
        self, tagger: Tagger, rule: DecisionRule, uploads: list[Upload]
    ) -> Prediction:
        if not uploads:
            raise Refusal("no_images", "The request holds no image.")
        results = await self.batcher.tag(tagger, rule, uploads)
        error = results[0].error if len(uploads) == 1 and results else None
        if error and error.code in STATUS:  # A bad box is a record, also if it is alone.
            raise Refusal(error.code, error.message)
        return Prediction(tagger.model.name, results)


def choose_rule(tagger: Tagger, thresholds: str, overrides: Mapping[str, float]) -> DecisionRule:
    if thresholds == tagger.rule.threshold_set and not overrides:
        return tagger.rule
    try:
        return DecisionRule.choose(tagger.model.spec, thresholds, overrides)
    except DropnetError as error:
        raise Refusal("invalid_option", str(error)) from None


def describe(tagger: Tagger) -> Model:
    spec = tagger.model.spec
    return Model(
        name=tagger.model.name,
        attributes=spec.attributes,
        groups=spec.groups,
        marks=spec.marks,
        thresholds=spec.thresholds,
        input_size=spec.input_size,
        device=tagger.device,
        precision=tagger.precision,
        terms=spec.terms,
    )
