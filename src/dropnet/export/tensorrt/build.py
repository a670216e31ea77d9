"""From an ONNX graph to TensorRT's plan, with calls that TensorRT 10.3 to 11 and RTX all have."""

from typing import Any

from dropnet.errors import DropnetError
from dropnet.runners.batching import BATCH_SIZE
from dropnet.runners.tensorrt_engine import MAX_BATCH
from dropnet.runners.tensorrt_library import Library

# The best and the largest batch. DeepStream and Triton, which take planar input, send small ones.
PLANAR_BATCHES = BATCH_SIZE, 64
OWN_BATCHES = MAX_BATCH, MAX_BATCH


def build_plan(
    library: Library, graph: bytes, architecture: str, batches: tuple[int, int]
) -> bytes:
    """Builds an engine. TensorRT for RTX needs no GPU, and TensorRT builds for the current one."""
    api = library.api
    builder = library.start("Builder")
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, library.logger)
    if not parser.parse(graph):
        raise library.failure(f"read the graph: {parser.get_error(0).desc()}")

    config = builder.create_builder_config()
    config.clear_flag(api.BuilderFlag.TF32)  # It keeps too few bits for FP32's gate.
    profile = builder.create_optimization_profile()
    name, (_, *crop) = network.get_input(0).name, network.get_input(0).shape
    profile.set_shape(name, *((rows, *crop) for rows in (1, *batches)))
    config.add_optimization_profile(profile)
    if library.name == "tensorrt_rtx":
        _set_architecture(library, config, architecture)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.failure("build the engine")
    return bytes(plan)


def rtx_architectures(library: Library) -> list[str]:
    names = library.api.ComputeCapability.__members__
    return [name.lower() for name in names if name.startswith("SM")]


def _set_architecture(library: Library, config: Any, architecture: str) -> None:
    if architecture not in (known := rtx_architectures(library)):
        raise DropnetError(
            f"TensorRT for RTX builds for {', '.join(known)}, not for {architecture}. For other "
            "GPUs, such as a Jetson's, run dropnet engine there: see docs/guide/gpu.md."
        )
    config.num_compute_capabilities = 1
    capability = getattr(library.api.ComputeCapability, architecture.upper())
    if not config.set_compute_capability(capability, 0):
        raise library.failure(f"build for {architecture}")
