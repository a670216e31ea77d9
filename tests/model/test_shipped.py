import numpy as np
import onnxruntime
import pytest
from support import FACES, PEOPLE

from dropnet import Tagger
from dropnet.export.colour_mask import unmasked_graph, with_mask
from dropnet.files import sha256
from dropnet.images import load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.tagging.fingerprint import model_settings


@pytest.mark.parametrize("name", shipped_models())
def test_a_plain_session_gives_no_colour_to_a_grey_crop(name):
    model = ModelFolder.open(name)
    crop = load_crop((FACES if model.spec.subject == "face" else PEOPLE)[0], model.spec.input_size)
    crops = np.stack([crop, crop[:, :, [1, 1, 1]]])
    for precision in model.precisions:
        [scores] = onnxruntime.InferenceSession(model.graph(precision)).run(None, {"crops": crops})
        coloured, grey = scores[:, model.spec.colour_columns()]
        assert coloured.size and coloured.all() and not grey.any()


@pytest.mark.parametrize("name", shipped_models())
def test_a_migrated_file_is_the_file_that_it_names_with_the_mask(name):
    model = ModelFolder.open(name)
    for precision, file in model.spec.files.items():
        graph = unmasked_graph(model, precision)
        assert file.migrated_from in ("", sha256(graph))
        assert file.sha256 == sha256(with_mask(graph, model.spec.colour_columns()))


def test_a_job_knows_a_migrated_model_by_the_files_of_format_2():
    tagger = Tagger("pedestrian")
    hashes, _ = model_settings(tagger.model.spec, tagger.pipeline.rule, "cpu", "int8")["model"]
    assert [each[:16] for each in hashes] == ["da3db8f53352ee22", "00232ab47d23a237"]
