"""What a model adds to a Triton model repository."""

from importlib import resources
from pathlib import Path

import msgspec

from dropnet.errors import needs_extra
from dropnet.export.deploy.inputs import check_names, quoted, read_engine
from dropnet.export.new_folder import check_unused, write_new_folder
from dropnet.model.migration import graphs_lack_mask
from dropnet.model.spec import ModelSpec, document_bytes
from dropnet.model.thresholds import SCORE_DECIMALS, DecisionRule
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_engine import INPUT, OUTPUT

_ONNX_MAX_BATCH = 64
_CONFIG = "config.pbtxt"

# Without a name in a config, Triton takes the folder's.
_TENSORS = """\
max_batch_size: {max_batch}
input {{ name: "{input}" data_type: {data_type} dims: {dims} }}
output {{ name: "{output}" data_type: TYPE_FP32 dims: [{attributes}] label_filename: "labels.txt" }}
"""
_NETWORK = 'backend: "{backend}"\ndynamic_batching {{ }}\n'
_STEP = """\
backend: "python"
max_batch_size: {max_batch}
input {{ name: "{output}" data_type: TYPE_FP32 dims: [{attributes}] }}
output {{ name: "unknown" data_type: TYPE_BOOL dims: [{attributes}] }}
instance_group {{ kind: KIND_CPU }}
dynamic_batching {{ }}
"""
_ENSEMBLE = """\
output {{ name: "unknown" data_type: TYPE_BOOL dims: [{attributes}] }}
platform: "ensemble"
ensemble_scheduling {{
  step {{
    model_name: {network} model_version: -1
    input_map {{ key: "{input}" value: "{input}" }}
    output_map {{ key: "{output}" value: "{output}" }}
  }}
  step {{
    model_name: {step} model_version: -1
    input_map {{ key: "{output}" value: "{output}" }}
    output_map {{ key: "unknown" value: "unknown" }}
  }}
}}
"""
# As under `--device cuda`: no TF32, and no timing of every kernel at each new batch size.
# In a config that has parameters, Triton takes the second option only from those. 1 is HEURISTIC.
_CUDA_OPTIONS = """\
optimization { execution_accelerators { gpu_execution_accelerator {
  name: "cuda" parameters { key: "use_tf32" value: "0" }
} } }
parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }
"""
_RESIZE = {
    "area": "Stretch the whole crop with OpenCV: first shrink each side that is too long with "
    "INTER_AREA, then grow each side that is too short with INTER_LINEAR.",
    "linear": "Stretch the whole crop bilinearly, as dropnet.images.load_crop does.",
}
_DECISION = (
    f"Round each score to {SCORE_DECIMALS} decimals. One that reaches its threshold is a tag. "
    "Except under balanced, only the highest such score in each group is. "
    "An attribute in needs_colour, or in a list of gates, whose score is exactly 0, before "
    "rounding, is unknown, since the crop cannot show it. "
    "It is never a tag, even at a threshold of 0. "
    "If there is a crop_attribute and its score is below its threshold, or if every score is below "
    "crop_floor, the picture is no crop, and has no tags. Leave the attributes in hidden out of "
    "the tags."
)


def write_triton_models(
    model: ModelFolder, repository: Path, engine_path: Path | None
) -> list[Path]:
    """Writes the network, a step that finds what is unknown, and an ensemble of the two.

    The network is the engine if there is one, or else the FP32 ONNX file.
    """
    check_names(model, "Triton")
    spec = model.spec
    height, width = spec.input_size.height, spec.input_size.width
    if engine_path:
        engine = read_engine(engine_path, model, "Triton")
        files = {"1/model.plan": engine.plan, "1/model.plan.json": document_bytes(engine.record)}
        backend, max_batch, layout = "tensorrt", engine.record.max_batch, "CHW"
        tensor = {"input": INPUT, "data_type": "TYPE_FP32", "dims": [3, height, width]}
    else:
        files = {"1/model.onnx": _masked_graph(model)}
        backend, max_batch, layout = "onnxruntime", _ONNX_MAX_BATCH, "HWC"
        tensor = {"input": "crops", "data_type": "TYPE_UINT8", "dims": [height, width, 3]}
    step, rule = f"{model.name}-unknown", DecisionRule.choose(spec, "f1")
    fields = tensor | {"max_batch": max_batch, "output": OUTPUT, "attributes": len(spec.attributes)}
    shared = _TENSORS.format(**fields) + _as_parameters(_for_clients(spec, rule, layout))
    network = _NETWORK.format(backend=backend) + ("" if engine_path else _CUDA_OPTIONS)
    ensemble = _ENSEMBLE.format(network=quoted(model.name), step=quoted(step), **fields)
    labels = "".join(f"{name}\n" for name in spec.attributes).encode()
    folders = {
        model.name: {**files, _CONFIG: (network + shared).encode(), "labels.txt": labels},
        step: {
            "1/model.py": (resources.files(__package__) / "triton_unknown.py").read_bytes(),
            _CONFIG: (_STEP.format(**fields) + _as_parameters(_for_step(spec, rule))).encode(),
        },
        f"{model.name}-with-unknown": {
            "1/empty": b"",  # Triton needs the folder, which Git and S3 keep only with a file.
            _CONFIG: (ensemble + shared).encode(),
            "labels.txt": labels,
        },
    }
    for name in folders:
        check_unused(repository / name)
    for name, content in folders.items():
        write_new_folder(repository / name, content)
    return [repository / name for name in folders]


def _for_clients(spec: ModelSpec, rule: DecisionRule, layout: str) -> dict[str, object]:
    return {
        "attributes": spec.attributes,
        "groups": spec.groups,
        "thresholds": spec.thresholds,
        "crop_attribute": spec.crop_attribute,
        "crop_floor": spec.crop_floor,
        "hidden": [name for name in spec.attributes if name not in rule.shown],
        "needs_colour": spec.needs_colour,
        "gates": spec.gates,
        "decision": _DECISION,
        "preprocessing": {
            "height": spec.input_size.height,
            "width": spec.input_size.width,
            "channels": "RGB",
            "layout": layout,
            "range": [0, 255],
            "resize": _RESIZE[spec.input_size.resize],
            "trim_padding": spec.trim_padding,
        },
        "terms": spec.terms,
    }


def _for_step(spec: ModelSpec, rule: DecisionRule) -> dict[str, object]:
    """A picture is a crop if the best of its `crop_columns` reaches `crop_threshold`."""
    output = spec.crop_attribute
    return {
        "may_be_unknown": spec.mask().columns,
        "crop_columns": spec.columns_of([output] if output else spec.attributes),
        "crop_threshold": rule.thresholds[output] if output else spec.crop_floor,
        "decimals": SCORE_DECIMALS,
    }


def _as_parameters(values: dict[str, object]) -> str:
    texts = {key: quoted(msgspec.json.encode(value).decode()) for key, value in values.items()}
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: {text} }} }}\n'
        for key, text in texts.items()
    )


def _masked_graph(model: ModelFolder) -> bytes:
    if not graphs_lack_mask(model.spec):
        return model.graph("fp32")
    with needs_extra("calibrate"):  # for the onnx package
        from dropnet.export.graph_mask import with_mask
    return with_mask(model.graph("fp32"), model.spec.mask())
