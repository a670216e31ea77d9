import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import FACES, FIXED_MODEL, PEOPLE, changed

from dropnet import DropnetError, Tagger
from dropnet.crop_checks import masked
from dropnet.export.graph_mask import unmasked_graph, with_mask
from dropnet.export.tensorrt.gate import Gate
from dropnet.export.tensorrt.graphs import derive_graph, on_cpu
from dropnet.files import sha256
from dropnet.images import load_crop
from dropnet.model.mask import Mask
from dropnet.model_folder import ModelFolder
from dropnet.runners.onnx_runtime import CpuRunner
from dropnet.scoring.parity import Reference, check_scores

FIXED = ModelFolder.open(FIXED_MODEL)
LOWER = FIXED.spec.groups["lower"]
GATES = {"female": ("pants", *LOWER), "short_sleeves": ("hat", "pants")}  # Any output can be one.
COLOURED = np.stack([load_crop(path, FIXED.spec.input_size) for path in (*PEOPLE, *FACES)])
CROPS = np.concatenate([COLOURED, COLOURED[..., [1, 1, 1]]])


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    folder = shutil.copytree(FIXED_MODEL, tmp_path_factory.mktemp("gates") / "model")
    graph = with_mask(FIXED.graph("fp32"), FIXED.spec.mask_for(LOWER, GATES))
    (folder / "model.onnx").write_bytes(graph)
    files = {"fp32": {"name": "model.onnx", "sha256": sha256(graph)}}
    return ModelFolder.open(changed(folder, files=files, gates=GATES, needs_colour=LOWER))


@pytest.mark.parametrize("colours", [(), LOWER])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_graph_gives_what_numpy_gives(precision, colours):
    mask, graph = FIXED.spec.mask_for(colours, GATES), FIXED.graph(precision)
    plain = CpuRunner(graph, precision, features=True)(CROPS)
    assert 0 < mask.behind_shut_gates(plain).any(axis=1).mean() < 1
    found = CpuRunner(with_mask(graph, mask), precision, features=True)(CROPS)
    np.testing.assert_array_equal(found, masked(mask, CROPS, plain))


def test_a_record_names_what_is_behind_a_shut_gate_and_never_tags_a_gate(gated):
    for result in Tagger(gated.path, all_tags=True).tag(list(COLOURED)):
        shut = {name for gate, own in GATES.items() if result.scores[gate] < 0.5 for name in own}
        assert set(result.unknown or ()) == shut
        assert not {*GATES, *shut} & set(result.tags)


def test_an_engines_graph_has_the_gates_too(gated):
    assert unmasked_graph(gated, "fp32") == FIXED.graph("fp32")
    graph = derive_graph(gated, "fp32", Gate(gated, CROPS), print, planar=True)
    expected = CpuRunner(gated.graph("fp32"), "fp32")(CROPS) == 0
    np.testing.assert_array_equal(on_cpu(graph, "fp32")(CROPS) == 0, expected)


def test_no_option_moves_a_gate(gated):
    with pytest.raises(DropnetError, match="female is a gate"):
        Tagger(gated.path, overrides={"female": 0.1})


@pytest.mark.parametrize("gates", [{"hat": ["hat"]}, {"hat": ["cap"]}, {"legs": ["pants"]}])
def test_a_spec_with_senseless_gates_is_refused(model_copy, gates):
    with pytest.raises(DropnetError, match="damaged"):
        ModelFolder.open(changed(model_copy, gates=gates))


def test_parity_allows_a_gate_on_its_edge_and_nothing_else_behind_it():
    def passes(scores, reference):
        return check_scores(lambda crops: np.tile(scores, (len(crops), 1)), reference).passed

    reference = Reference("FP32", CROPS[:1], np.array([[0.50001, 0.9]]), mask=Mask(gates={0: [1]}))
    assert passes([0.49999, 0], reference)
    assert not passes([0.49999, 0], replace(reference, mask=Mask()))
    assert not passes([0.4, 0], reference)
    assert not passes([0.50001, 0], reference)
    assert not passes([0.49999, np.nan], reference)
