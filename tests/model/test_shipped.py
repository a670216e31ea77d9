import numpy as np
import onnx
import onnxruntime
import pytest
from support import FACES, PEOPLE

from dropnet import Tagger
from dropnet.export.graph_mask import unmasked_graph, with_mask
from dropnet.images import decode, load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder


@pytest.mark.parametrize("name", ["face", "pedestrian", "pedestrian-fast"])  # These name colours.
def test_a_plain_session_gives_no_colour_to_a_grey_crop(name):
    model = ModelFolder.open(name)
    crop = load_crop((FACES if model.spec.subject == "face" else PEOPLE)[0], model.spec.input_size)
    crops = np.stack([crop, crop[:, :, [1, 1, 1]]])
    for precision in model.precisions:
        [scores] = onnxruntime.InferenceSession(model.graph(precision)).run(None, {"crops": crops})
        coloured, grey = scores[:, model.spec.colour_columns()]
        assert coloured.size and coloured.all() and not grey.any()


@pytest.mark.parametrize("name", shipped_models())
def test_a_shipped_graph_opens_for_editing_with_constant_kernels_and_the_same_scores(name):
    model = ModelFolder.open(name)
    graph = onnx.load_from_string(unmasked := unmasked_graph(model, "fp32")).graph
    floats = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    assert {node.input[1] for node in graph.node if node.op_type == "Conv"} <= floats
    examples = FACES if model.spec.subject == "face" else PEOPLE
    feed = {"crops": np.stack([load_crop(path, model.spec.input_size) for path in examples])}
    stored, edited = (
        onnxruntime.InferenceSession(each).run(None, feed)[0]
        for each in (model.graph("fp32"), with_mask(unmasked, model.spec.mask()))
    )
    np.testing.assert_allclose(edited, stored, atol=1e-6)


@pytest.mark.parametrize("name", ["pedestrian", "pedestrian-fast"])
def test_a_person_who_is_cut_off_at_the_waist_has_unknown_legs(name):
    tagger, people = Tagger(name), [decode(path) for path in PEOPLE]
    legs = set(tagger.model.spec.gates["legs_visible"])
    for whole in tagger.tag(people):
        assert legs & set(whole.tags)
    for cut in tagger.tag([person[: len(person) * 2 // 5] for person in people]):
        assert cut.withheld or legs <= set(cut.unknown)
