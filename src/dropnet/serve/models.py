"""The loaded models: what runs on a batch of uploads, and what a request asks of them."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, groupby, islice

import numpy as np
from PIL import Image

from dropnet.arrays import Scores
from dropnet.errors import DropnetError, ImageError, unknown_name
from dropnet.images import decode
from dropnet.model.shipped_files import shipped_models
from dropnet.model.subjects import subject_of
from dropnet.model.thresholds import DecisionRule
from dropnet.pipeline import Pipeline, Prepared, failed
from dropnet.results import Reason, Result
from dropnet.runners.batching import batches, default_threads
from dropnet.scenes.detectors import LEAST_CONFIDENCE
from dropnet.scenes.scene import SceneTagger, scene_taggers
from dropnet.serve.batcher import Batcher
from dropnet.serve.body import BodyBudget
from dropnet.serve.metrics import Metrics, ModelMetrics
from dropnet.serve.request_log import current_request
from dropnet.serve.schemas import STATUS, ApiError, Model, Prediction, Preview
from dropnet.serve.settings import Settings
from dropnet.serve.uploads import Upload
from dropnet.tagger import Tagger

FAILURES_TO_GIVE_UP = 3
PREVIEW_SIDE = 1280


class ServedModel:
    """One model, with its detector if the service detects."""

    def __init__(self, pipeline: Pipeline, scenes: SceneTagger | None, metrics: Metrics) -> None:
        folder, spec, runner = pipeline.model, pipeline.model.spec, pipeline.runner
        self.pipeline, self.scenes = pipeline, scenes
        self.failures_in_a_row = 0
        self.info = Model(
            name=folder.name,
            model_version=spec.provenance.dropnet_version,
            model_hash=folder.model_hash,
            subject=scenes.subject if scenes else subject_of(spec),
            attributes=spec.attributes,
            tag_attributes=pipeline.rule.shown,
            crop_attribute=spec.crop_attribute,
            groups=spec.groups,
            marks=spec.marks,
            thresholds=spec.thresholds,
            input_size=spec.input_size,
            detects=scenes is not None,
            device=runner.device,
            precision=runner.precision,
            terms=spec.terms,
        )
        self._metrics = ModelMetrics(
            metrics,
            folder.name,
            spec.attributes,
            version=self.info.model_version,
            hash=folder.model_hash,
            precision=runner.precision,
            device=runner.device,
        )
        self._cached_rule = lru_cache(maxsize=32)(self._new_rule)

    def rule(
        self,
        thresholds: str,
        overrides: Mapping[str, float],
        all_tags: bool,
        attributes: Iterable[str] | None,
    ) -> DecisionRule:
        """The decision rule for a request's options. Raises `ApiError` if one is wrong."""
        chosen = None if attributes is None else tuple(dict.fromkeys(attributes))
        try:
            return self._cached_rule(thresholds, tuple(overrides.items()), all_tags, chosen)
        except DropnetError as error:
            raise ApiError("invalid_option", str(error)) from None

    def scenes_for(self, detect: bool, min_confidence: float | None) -> SceneTagger | None:
        """What detects for a request's options, if anything. Raises `ApiError` if one is wrong."""
        if detect and not self.scenes:
            raise ApiError(
                "invalid_option",
                "This service runs no detector. Send boxes, or start it with --detect "
                "(DROPNET_DETECT=1).",
            )
        if min_confidence is None:
            return self.scenes if detect else None
        if not (detect and self.scenes and LEAST_CONFIDENCE <= min_confidence <= 1):
            message = f"min_confidence is from {LEAST_CONFIDENCE} to 1, and needs detect=true."
            raise ApiError("invalid_option", message)
        detector = replace(
            self.scenes.detector, min_confidence=min_confidence, has_default_confidence=False
        )
        return SceneTagger(self.pipeline, detector)

    def tag_batch(self, batch: Sequence[tuple[DecisionRule, list[Upload]]]) -> list[list[Result]]:
        """Decodes and scores the uploads of several requests, and returns each one's records."""
        prepared = [list(chain.from_iterable(map(self._prepare, part))) for _, part in batch]
        items = list(chain.from_iterable(prepared))
        try:
            scores = self._score(items)
        except Exception:
            self.failures_in_a_row += 1
            raise
        # Metrics are counted under the model's own rule, which no client can move.
        own = self.pipeline.decide(items, scores)
        errors = len(own) - own.errors.count(None)
        decisions = own.decisions[own.decided]
        self._metrics.count(decisions, len(own) - len(decisions) - errors, errors)

        records: list[Result] = []
        start = 0
        # Neighbours with the same rule are decided in one call.
        for rule, run in groupby(range(len(batch)), lambda index: batch[index][0]):
            alike = [item for index in run for item in prepared[index]]
            end = start + sum(item.crop is not None for item in alike)
            is_done = len(alike) == len(items) and rule == self.pipeline.rule
            decided = own if is_done else self.pipeline.decide(alike, scores[start:end], rule=rule)
            records += decided.results()
            start = end
        in_order = iter(records)
        return [list(islice(in_order, len(part))) for part in prepared]

    def _new_rule(
        self,
        thresholds: str,
        overrides: tuple[tuple[str, float], ...],
        all_tags: bool,
        attributes: tuple[str, ...] | None,
    ) -> DecisionRule:
        spec = self.pipeline.model.spec
        return DecisionRule.choose(
            spec, thresholds, dict(overrides), all_tags=all_tags, attributes=attributes
        )

    def _prepare(self, upload: Upload) -> Sequence[Prepared]:
        if upload.error:
            items = failed(upload.source, upload.error, upload.boxes)
        elif upload.scenes:
            items = upload.scenes.prepare(upload.source, upload.content)
        elif upload.boxes is None:
            items = [self.pipeline.prepare(upload.source, upload.content)]
        else:
            items = list(self.pipeline.prepare_boxes(upload.source, upload.content, upload.boxes))
        for row, box_id in enumerate((upload.box_ids or ())[: len(items)]):
            items[row] = items[row].at(box_id=box_id)
        return items

    def _score(self, items: Sequence[Prepared]) -> Scores:
        parts = [self.pipeline.score([])[0]]
        # One image may have more boxes than fit a batch.
        for crops in batches(item for item in items if item.crop is not None):
            parts.append(self.pipeline.score(crops)[0])
            self.failures_in_a_row = 0
            self._metrics.batch_size.observe(len(crops))
        return np.concatenate(parts)


class ServedModels:
    """All the models of one worker, with the queue, memory and metrics that they share."""

    def __init__(self, settings: Settings) -> None:
        """Loads each model and runs it once. Raises `DropnetError` if one does not work."""
        self.limits = settings.limits
        self.metrics = Metrics()
        self.by_name = {
            pipeline.model.name: ServedModel(pipeline, scenes, self.metrics)
            for pipeline, scenes in load_models(settings)
        }
        self.bodies = BodyBudget(self.limits)
        # The spare thread keeps a core busy while another waits for the event loop's GIL.
        threads = settings.threads or default_threads() + 1
        self.batcher = Batcher(threads, self.limits, self.metrics.queued_images)

    def healthy(self) -> bool:
        """False while a model keeps failing, as it does once its GPU is lost."""
        return all(each.failures_in_a_row < FAILURES_TO_GIVE_UP for each in self.by_name.values())

    def find(self, name: str) -> ServedModel:
        """The model that a request names."""
        if name not in self.by_name:
            raise ApiError("unknown_model", str(unknown_name("model", name, self.by_name)))
        return self.by_name[name]

    async def predict(
        self,
        model: ServedModel,
        rule: DecisionRule,
        uploads: list[Upload],
        scenes: SceneTagger | None,
    ) -> Prediction:
        """Tags a request's images. A lone image that cannot be read is the request's error."""
        info, logged = model.info, current_request.get(None)
        if logged:
            logged.model, logged.model_hash = info.name, info.model_hash
            logged.images = len(uploads)
        if not uploads:
            raise ApiError("no_images", "The request holds no image.")
        if scenes:
            if any(upload.boxes is not None for upload in uploads):
                raise ApiError("invalid_option", "Give boxes or detect=true, not both.")
            uploads = [replace(upload, scenes=scenes) for upload in uploads]
        results = await self.batcher.submit(model.tag_batch, rule, uploads)
        error = results[0].error if len(uploads) == 1 and results else None
        if error and error.code in STATUS:  # A bad box is a record, also if it is alone.
            raise ApiError(error.code, error.message)
        return Prediction(info.name, info.model_version, info.model_hash, results)

    async def preview(self, uploads: list[Upload]) -> Preview:
        """Makes a JPEG of an image, for a browser that cannot show its format."""
        if len(uploads) != 1:
            raise ApiError("too_many_images" if uploads else "no_images", "Send one image.")
        (outcome,) = await self.batcher.submit(_preview_batch, None, uploads)
        if isinstance(outcome, Reason):
            raise ApiError(outcome.code, outcome.message)
        return outcome


def load_models(settings: Settings) -> list[tuple[Pipeline, SceneTagger | None]]:
    """Opens each model, and its detector if the service detects. Raises `DropnetError`."""
    taggers: dict[str, Tagger] = {}
    for model in settings.models or shipped_models():
        tagger = Tagger(model, device=settings.device, precision=settings.precision)
        if (other := taggers.setdefault(tagger.model.name, tagger)) is not tagger:
            raise DropnetError(
                f"{other.model.path} and {tagger.model.path} would both be served as "
                f"{tagger.model.name!r}. Rename one folder."
            )
    if not taggers:
        raise DropnetError("This install has no shipped models. Name a model folder with -m.")
    loaded = [tagger.pipeline for tagger in taggers.values()]
    if settings.detect or settings.detectors:
        scenes = scene_taggers(loaded, settings.detectors, subject=settings.subject)
        return list(zip(loaded, scenes, strict=True))
    return [(pipeline, None) for pipeline in loaded]


def loading_problem(settings: Settings) -> str | None:
    """Why the models do not load, if they do not."""
    try:
        load_models(settings)
    except (DropnetError, OSError) as error:
        return str(error)
    return None


def _preview_batch(batch: Sequence[tuple[None, list[Upload]]]) -> list[list[Preview | Reason]]:
    return [[upload.error or _preview(upload.content) for upload in part] for _, part in batch]


def _preview(content: bytes) -> Preview | Reason:
    try:
        image = Image.fromarray(decode(content))
    except ImageError as error:
        return Reason.of(error)
    (width, height), encoded = image.size, io.BytesIO()
    image.thumbnail((PREVIEW_SIDE, PREVIEW_SIDE))
    image.save(encoded, "JPEG", quality=85)
    return Preview(width, height, encoded.getvalue())
