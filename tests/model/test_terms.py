import pytest
from msgspec.structs import replace

from dropnet.model.shipped_files import shipped_models
from dropnet.model.spec import DataSource
from dropnet.model_folder import ModelFolder

ALLOWED = {
    ("PA-100K", "CC BY 4.0"),
    ("FairFace", "CC BY 4.0"),
    ("Labels from words", "Apache-2.0"),
}
OPEN = "Commercial use is allowed, with the credits in its card."


@pytest.mark.parametrize("name", ["pedestrian-open", "face-open"])
def test_an_open_model_has_only_allowed_sources(name):
    model = ModelFolder.open(name)
    trained = model.spec.provenance
    assert trained.data and {(source.name, source.terms) for source in trained.data} <= ALLOWED
    assert not (trained.started_from or trained.teacher)
    assert not trained.pretrained or trained.backbone == "vit_base_patch16_siglip_224.v2_webli"
    card = (model.path / "README.md").read_text("utf-8")
    rows = card.partition("| Data | Credit |\n")[2].partition("\n\n")[0].splitlines()[1:]
    assert [row.split(" | ")[0][2:] for row in rows] == [source.name for source in trained.data]


@pytest.mark.parametrize("name", shipped_models(large=True))
def test_only_the_open_models_say_that_they_allow_commercial_use(name):
    expected = OPEN if name.endswith("-open") else "For non-commercial research only."
    assert ModelFolder.open(name).spec.terms_in_brief() == expected


@pytest.mark.parametrize(
    "change",
    [
        {"data": (DataSource("mine.csv", "", ""),)},
        {"data": ()},
        {"pretrained": True, "backbone": "resnet18.a1_in1k", "backbone_licence": "apache-2.0"},
        {"pretrained": True, "backbone_licence": "not stated"},
        {"teacher": "resnet50"},
    ],
)
def test_anything_of_unknown_terms_takes_that_statement_away(change):
    spec = ModelFolder.open("face-open").spec
    trained = replace(spec.provenance, **change)
    assert replace(spec, provenance=trained, terms=trained.terms()).terms_in_brief() != OPEN
    assert replace(spec, terms="Only for us.").terms_in_brief() != OPEN
