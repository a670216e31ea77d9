"""One model of a Triton model repository."""

from pathlib import Path

import msgspec

from dropnet.errors import needs_extra
from dropnet.export.deploy.inputs import check_names, quoted, read_engine
from dropnet.export.new_folder import write_new_folder
from dropnet.model.migration import graphs_lack_mask
from dropnet.model.spec import document_bytes
from dropnet.model.thresholds import SCORE_DECIMALS, DecisionRule
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_engine import INPUT, OUTPUT

_ONNX_MAX_BATCH = 64

# Without a name in it, Triton takes the folder's.
_CONFIG = """\
backend: "{backend}"
max_batch_size: {max_batch}
input {{ name: "{input}" data_type: {data_type} dims: {dims} }}
output {{ name: "{output}" data_type: TYPE_FP32 dims: [{attributes}] label_filename: "labels.txt" }}
dynamic_batching {{ }}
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


def write_triton_model(model: ModelFolder, repository: Path, engine_path: Path | None) -> Path:
    """Serves the engine if there is one, or else the FP32 ONNX file."""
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
    config = _CONFIG.format(
        backend=backend,
        max_batch=max_batch,
        output=OUTPUT,
        attributes=len(spec.attributes),
        **tensor,
    )
    if not engine_path:
        config += _CUDA_OPTIONS
    shown = DecisionRule.choose(spec, "f1").shown
    parameters = {
        "attributes": spec.attributes,
        "groups": spec.groups,
        "thresholds": spec.thresholds,
        "crop_attribute": spec.crop_attribute,
        "crop_floor": spec.crop_floor,
        "hidden": [name for name in spec.attributes if name not in shown],
        "needs_colour": spec.needs_colour,
        "gates": spec.gates,
        "decision": _DECISION,
        "preprocessing": {
            "height": height,
            "width": width,
            "channels": "RGB",
            "layout": layout,
            "range": [0, 255],
            "resize": _RESIZE[spec.input_size.resize],
            "trim_padding": spec.trim_padding,
        },
        "terms": spec.terms,
    }
    for key, value in parameters.items():
        text = quoted(msgspec.json.encode(value).decode())
        config += f'parameters {{ key: "{key}" value {{ string_value: {text} }} }}\n'
    files["config.pbtxt"] = config.encode()
    files["labels.txt"] = "".join(f"{name}\n" for name in spec.attributes).encode()
    write_new_folder(repository / model.name, files)
    return repository / model.name


def _masked_graph(model: ModelFolder) -> bytes:
    if not graphs_lack_mask(model.spec):
        return model.graph("fp32")
    with needs_extra("calibrate"):  # for the onnx package
        from dropnet.export.graph_mask import with_mask
    return with_mask(model.graph("fp32"), model.spec.mask())
