"""`dropnet engine`: builds engines, checks them on this GPU, and keeps those that pass."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from dropnet.errors import CheckFailed, DropnetError, unknown_name
from dropnet.export.tensorrt.build import OWN_BATCHES, PLANAR_BATCHES, build_plan
from dropnet.export.tensorrt.gate import Gate, crops_per_second
from dropnet.export.tensorrt.graphs import derive_graph
from dropnet.export.tensorrt.views import crop_views
from dropnet.files import sha256
from dropnet.model_folder import ModelFolder
from dropnet.runners.base import Runner
from dropnet.runners.engine_cache import PRECISIONS, CudaGraphCache, EngineCache, measured_speed
from dropnet.runners.engine_file import (
    FORMAT_VERSION,
    Engine,
    EngineRecord,
    Precision,
    Target,
    Verification,
    check_replaceable,
    model_hash,
    read_masked_engine,
)
from dropnet.runners.onnx_runtime import CudaRunner
from dropnet.runners.tensorrt_engine import TensorRtRunner
from dropnet.runners.tensorrt_library import Library, load_library
from dropnet.scoring.parity import BATCH_SIZES


class EngineJob:
    """`crops` are the images to check on. Without any, the shipped examples serve."""

    def __init__(
        self,
        model: ModelFolder,
        crops: Sequence[Path],
        log: Callable[[str], None],
        ordinal: int = 0,
    ) -> None:
        self._model, self._log, self._ordinal = model, log, ordinal
        self._gate = Gate(model, crop_views(crops, model.spec.input_size))

    def build_here(self, precision: str, out: Path | None = None) -> Engine:
        """Under `auto`: the faster of FP16 and INT8, or FP32 if neither can be had.

        An engine for `out` takes planar floats, as DeepStream needs. Others take uint8 crops.
        """
        named = None if precision == "auto" else _known(precision)
        if out:
            check_replaceable(out)
        cache, planar = EngineCache(self._model, self._ordinal), out is not None
        engine = self._verified(cache, named, planar) if named else self._fastest(cache, planar)
        if out:
            self._write(engine, out)
        return engine

    def build_for_cuda(self) -> Engine:
        """Checks the FP16 graph under ONNX Runtime on the GPU, and keeps it for `--device cuda`."""
        cache = CudaGraphCache(self._model, self._ordinal)
        graph = derive_graph(self._model, "fp16", self._gate, self._log).SerializeToString()
        engine = self._unverified(graph, "fp16", cache.target, planar=False)
        try:
            return self._check(cache, engine, CudaRunner(graph, "fp16", self._ordinal))
        except CheckFailed:
            cache.discard("fp16")
            raise

    def build_for(self, architecture: str, precision: str, out: Path | None = None) -> Engine:
        """Nothing can be measured here, so `auto` is FP16, which leaves the gate the most room."""
        named = _known("fp16" if precision == "auto" else precision)
        architecture = architecture.lower().replace("_", "")
        out = out or Path(f"{self._model.name}.{named}.{architecture}.engine")
        check_replaceable(out)
        library = load_library("tensorrt_rtx")
        target = Target(library.name, library.version, architecture)
        engine = self._build(library, target, named, planar=True)
        self._write(engine, out)
        return engine

    def verify_file(self, path: Path) -> Engine:
        """Checks an engine that was built elsewhere, and takes it into the cache."""
        engine = read_masked_engine(path, self._model)
        cache = EngineCache(self._model, self._ordinal)
        if engine.record.target != cache.target:
            raise DropnetError(
                f"{path} was built for {engine.record.target}, and this is {cache.target}. "
                "Build it here instead."
            )
        return self._admit(cache, engine)

    def _fastest(self, cache: EngineCache, planar: bool) -> Engine:
        engines = []
        for precision in ("fp16", "int8"):
            try:
                engines.append(self._verified(cache, _known(precision), planar))
            except DropnetError as error:
                self._log(f"{precision} is left out. {error}")
        return max(engines or [self._verified(cache, "fp32", planar)], key=measured_speed)

    def _verified(self, cache: EngineCache, precision: Precision, planar: bool) -> Engine:
        """A cached engine is checked again, since the crops or the driver may be new."""
        cached = None
        with suppress(DropnetError):  # A damaged one is built again.
            cached = cache.find(precision)
        if (
            cached
            and cached.record.planar == planar
            and not cached.record.lacks_mask_for(self._model)
        ):
            self._log(f"Checking {cache.path(precision)} again. To build anew, delete it.")
            try:
                return self._admit(cache, cached)
            except CheckFailed as failure:
                self._log(str(failure))
                cache.discard(precision)
        with cache.gpu.current():
            engine = self._build(cache.library, cache.target, precision, planar)
        return self._admit(cache, engine)

    def _build(
        self, library: Library, target: Target, precision: Precision, planar: bool
    ) -> Engine:
        self._log(f"Building {precision} for {target}. This may take minutes.")
        graph = derive_graph(self._model, precision, self._gate, self._log, planar=planar)
        batches = PLANAR_BATCHES if planar else OWN_BATCHES
        plan = build_plan(library, graph.SerializeToString(), target.architecture, batches)
        return self._unverified(plan, precision, target, planar)

    def _unverified(
        self, plan: bytes, precision: Precision, target: Target, planar: bool
    ) -> Engine:
        record = EngineRecord(
            format_version=FORMAT_VERSION,
            model_sha256=model_hash(self._model),
            engine_sha256=sha256(plan),
            precision=precision,
            target=target,
            max_batch=max(PLANAR_BATCHES if planar else OWN_BATCHES),
            verified="unverified",
            planar=planar,
            masks_colours=bool(self._model.spec.needs_colour),
        )
        return Engine(plan, record)

    def _admit(self, cache: EngineCache, engine: Engine) -> Engine:
        runner = TensorRtRunner(cache.library, cache.gpu, engine.plan, engine.record.precision)
        return self._check(cache, engine, runner)

    def _check(self, cache: EngineCache | CudaGraphCache, engine: Engine, runner: Runner) -> Engine:
        """Caches the engine if it passes parity, and raises `CheckFailed` if not."""
        precision = engine.record.precision
        parity = self._gate.check(runner, precision, sorted({*BATCH_SIZES, runner.batch_size}))
        if not parity.passed:
            raise CheckFailed(f"The {precision} engine failed, and is not kept: {parity.failure}.")
        speed = crops_per_second(runner, self._gate.crops)
        check = Verification(cache.gpu.name, parity, round(speed, 1))
        engine = Engine(engine.plan, replace(engine.record, verified=check))
        cache.add(engine)
        self._log(
            f"{precision} passed on {cache.gpu.name}: {parity.summary()}, "
            f"{speed:,.0f} crops a second. Kept as {cache.path(precision)}"
        )
        return engine

    def _write(self, engine: Engine, out: Path) -> None:
        check_replaceable(out)  # Again, since minutes have passed.
        engine.write(out)
        self._log(
            f"Wrote the {engine.record.precision} engine to {out}, with its record beside it."
        )


def _known(precision: str) -> Precision:
    for known in PRECISIONS:
        if known == precision:
            return known
    raise unknown_name("precision", precision, ("auto", *PRECISIONS))
