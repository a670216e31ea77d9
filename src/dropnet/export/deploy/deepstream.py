"""A secondary classifier for DeepStream's `nvinfer`.

Its own parser gives one label for each output, under one threshold. So ours comes along.
"""

from importlib import resources
from pathlib import Path

from dropnet.crop_checks import MIN_SIDE
from dropnet.export.deploy.inputs import check_names, quoted, read_engine
from dropnet.export.new_folder import write_new_folder
from dropnet.model.spec import ModelSpec, document_bytes
from dropnet.model.thresholds import SCORE_DECIMALS, DecisionRule
from dropnet.model_folder import ModelFolder
from dropnet.runners.tensorrt_engine import OUTPUT

_LABEL_BYTES = 127  # MAX_LABEL_SIZE of nvdsmeta.h, less the closing zero
_UNKNOWN_PREFIX = "unknown:"

_CONFIG = """\
[property]
# No ONNX file is named, so that nvinfer cannot build an unchecked engine in this one's place.
model-engine-file=model.engine
batch-size={max_batch}
output-blob-names={output}

# A classifier of one class of the primary detector's objects.
network-type=1
process-mode=2
gie-unique-id={unique_id}
operate-on-gie-id=1
operate-on-class-ids={class_id}
# Smaller ones cannot be judged.
input-object-min-width={min_side}
input-object-min-height={min_side}

# RGB from 0 to 255, since the engine normalises. The box is stretched, bilinearly, on the GPU.
infer-dims=3;{height};{width}
model-color-format=0
net-scale-factor=1
maintain-aspect-ratio=0
scaling-filter=1
scaling-compute-hw=1

# The names and thresholds are in attributes.h.
custom-lib-path=libdropnet_parser.so
parse-classifier-func-name=ParseDropnetTags
"""
_MAKEFILE = """\
DEEPSTREAM_INCLUDES ?= /opt/nvidia/deepstream/deepstream/sources/includes

libdropnet_parser.so: parser.cpp attributes.h
\t$(CXX) -std=c++17 -O2 -shared -fPIC -I"$(DEEPSTREAM_INCLUDES)" -o $@ parser.cpp
"""


def write_deepstream_classifier(
    model: ModelFolder,
    out: Path,
    engine_path: Path,
    rule: DecisionRule,
    *,
    class_id: int,
    unique_id: int,
    unknown: bool,
) -> None:
    """`unknown` adds labels that are no tags, so the program that reads them must expect it."""
    prefix = _UNKNOWN_PREFIX if unknown else ""
    check_names(model, "DeepStream", _LABEL_BYTES - len(prefix))
    engine = read_engine(engine_path, model, "DeepStream")
    config = _CONFIG.format(
        max_batch=engine.record.max_batch,
        output=OUTPUT,
        unique_id=unique_id,
        class_id=class_id,
        min_side=MIN_SIDE,
        height=model.spec.input_size.height,
        width=model.spec.input_size.width,
    )
    files = {
        "nvinfer.txt": config.encode(),
        "model.engine": engine.plan,
        "model.engine.json": document_bytes(engine.record),
        "attributes.h": _attribute_table(model.spec, rule, prefix).encode(),
        "parser.cpp": (resources.files(__package__) / "deepstream_parser.cpp").read_bytes(),
        "Makefile": _MAKEFILE.encode(),
        "TERMS.txt": f"{model.spec.terms}\n".encode(),
    }
    write_new_folder(out, files)


def _attribute_table(spec: ModelSpec, rule: DecisionRule, unknown_prefix: str) -> str:
    masked = spec.mask().columns
    rows = (
        f"    {{{quoted(name)}, {value!r}, {int(name in rule.shown)}, {int(column in masked)}}},\n"
        for column, (name, value) in enumerate(rule.thresholds.items())
    )
    is_crop = list(rule.thresholds).index(rule.crop_attribute) if rule.crop_attribute else -1
    groups = (f"    {{{', '.join(map(str, columns))}}},\n" for columns in rule.exclusive)
    return (
        f"// In output order: name, {rule.threshold_set} threshold, shown, and may be unknown.\n"
        f"const Attribute kAttributes[] = {{\n{''.join(rows)}}};\n\n"
        "// Each of these yields at most one tag.\n"
        f"const std::vector<std::vector<unsigned>> kGroups = {{\n{''.join(groups)}}};\n\n"
        "// Below this output's threshold, a picture is no crop and gets no tags. -1: none.\n"
        f"const int kCropOutput = {is_crop};\n\n"
        "// So is a picture whose scores are all below this.\n"
        f"const double kCropFloor = {rule.crop_floor!r};\n\n"
        "// An unknown attribute's label begins with this. If it is empty, there is no label.\n"
        f"const std::string kUnknownPrefix = {quoted(unknown_prefix)};\n\n"
        f"const double kScoreSteps = 1e{SCORE_DECIMALS};\n"
    )
