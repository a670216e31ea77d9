from types import SimpleNamespace

import numpy as np
import pytest
from runners.conftest import (  # noqa: F401
    cache,
    job,
    nvidia_packages,
    stand_in_engine,
    stand_in_gpu,
    toy,
)
from support import FACES, PEOPLE, changed

from dropnet import Tagger
from dropnet.export.tensorrt.job import EngineJob
from dropnet.images import load_crop
from dropnet.model_folder import ModelFolder


@pytest.fixture(params=["crop_attribute", "crop_floor"])
def masked(request, model_copy):
    """A model with colours and a gate, some crops, and `Tagger`'s records of them."""
    spec = ModelFolder.open(model_copy).spec
    coloured = np.stack([load_crop(path, spec.input_size) for path in (*PEOPLE, *FACES)])
    crops = np.concatenate([coloured, coloured[..., [1, 1, 1]]])
    scores = Tagger(model_copy, precision="fp32").pipeline.runner(crops)
    thresholds = {key: {**values, "female": 0.5} for key, values in spec.thresholds.items()}
    # Either rule withholds about a third of the crops.
    thresholds["f1"]["bag"] = float(np.quantile(scores[:, spec.attributes.index("bag")], 0.3))
    rules = {"crop_attribute": "bag", "crop_floor": float(np.quantile(scores.max(axis=1), 0.3))}
    changed(
        model_copy,
        format_version=2,
        needs_colour=spec.groups["upper"],
        gates={"female": ["hat", "pants"]},
        marks={"hat": ["subjective"]},
        thresholds=thresholds,
        **{"crop_floor": 0, request.param: rules[request.param]},
    )
    records = Tagger(model_copy, device="cpu", precision="fp32").tag(crops)
    unknown = [set(record.unknown or ()) for record in records]
    assert any("upper_red" in names for names in unknown) and any("hat" in n for n in unknown)
    assert any(record.withheld for record in records[len(coloured) :])
    return SimpleNamespace(model=ModelFolder.open(model_copy), crops=crops, records=records)


@pytest.fixture
def masked_engine(masked, stand_in_gpu, tmp_path):  # noqa: F811
    EngineJob(masked.model, [], print).build_here("fp32", tmp_path / "masked.engine")
    return tmp_path / "masked.engine"
