import re
import shutil

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from support import ROOT


@pytest.mark.parametrize("builder", [WheelBuilder, SdistBuilder])
def test_the_archive_holds_the_whole_package_with_its_models_and_examples(builder, tmp_path):
    """A line in .gitignore is enough to drop a file from both."""
    (archive,) = builder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    shutil.unpack_archive(
        archive, unpacked := tmp_path / "unpacked", "zip" if builder is WheelBuilder else "gztar"
    )
    # As they lie in the checkout: a wheel has no src/, and an sdist has a folder around all.
    names = (path.relative_to(unpacked).as_posix() for path in unpacked.rglob("*"))
    places = (re.sub(r"^dropnet/shipped/|^dropnet-[^/]*/", "", name) for name in names)
    packed = {str(ROOT / re.sub("^dropnet/", "src/dropnet/", place)) for place in places}
    needed = {
        str(path)
        for folder in ("src/dropnet", "models", "examples")
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert str(ROOT / "models/face/model.int8.onnx") in needed
    assert needed - packed == set()


def test_the_metadata_names_the_licence_of_every_bundled_part():
    core = WheelBuilder(str(ROOT)).metadata.core
    assert set(core.license_expression.split(" AND ")) == {
        *("MIT", "Apache-2.0", "BSD-3-Clause", "LicenseRef-dropnet-weights")
    }
    texts = "".join((ROOT / name).read_text() for name in core.license_files)
    for words in ("MIT License", "Apache License", "Neither the name", "non-commercial research"):
        assert words in texts


def test_the_docker_build_gets_every_licence_file():
    """Without one, the wheel would be built with a licence missing."""
    admitted = {line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line[0] == "!"}
    files = WheelBuilder(str(ROOT)).metadata.core.license_files
    assert {name.split("/")[0] for name in files} <= admitted


@pytest.mark.parametrize(
    ("extra", "package", "allowed", "refused"),
    [
        ("heic", "pillow-heif", "1.8.1", "1.8.0"),
        ("serve", "uvicorn", "0.58.0", "0.59.0"),
        ("serve", "bentoml", "1.5.0", "1.4.39"),
        ("ray", "ray", "2.61.0", "2.62.0"),
    ],
)
def test_an_optional_package_is_held_to_safe_and_tested_versions(extra, package, allowed, refused):
    core = WheelBuilder(str(ROOT)).metadata.core
    assert package not in {Requirement(line).name for line in core.dependencies}
    (needed,) = (
        r for r in map(Requirement, core.optional_dependencies[extra]) if r.name == package
    )
    assert allowed in needed.specifier and refused not in needed.specifier
