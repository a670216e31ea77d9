"""`make arm-check`: the shipped models and the core's tests, on two emulated Arm CPUs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import FACES, PEOPLE, ROOT

from dropnet.export.checks import augmented_sample
from dropnet.images import load_crop
from dropnet.model.shipped_files import shipped_models
from dropnet.model_folder import ModelFolder
from dropnet.runners import open_runner
from dropnet.runners.base import score_in_batches
from dropnet.scoring.parity import BATCH_SIZES

HERE = Path(__file__).parent
# ONNX Runtime has other INT8 kernels for a CPU with the dot product instruction.
HAS_DOT_PRODUCT = {"cortex-a76": True, "cortex-a72": False}
# Those that rest on native code: decoding, resizing, the networks, and the writing of numbers.
CORE_TESTS = [
    "tests/images/test_images.py",
    "tests/scenes/test_detection.py",
    "tests/scenes/test_tracker.py",
    "tests/tagging/test_columns.py",
    "tests/test_crop_checks.py",
    "tests/test_tagger.py",
]
# QEMU ignores a limit on memory, and a download does not depend on the CPU.
LEFT_OUT = "not running_out_of_memory and not is_fetched"

pytestmark = pytest.mark.parametrize("cpu", HAS_DOT_PRODUCT)


@pytest.fixture(scope="session")
def python_on(tmp_path_factory):
    root = tmp_path_factory.mktemp("arm") / "root"
    subprocess.run([HERE / "make_root.sh", root, sys.executable], check=True)

    def python_on(cpu, *arguments):
        command = [root / cpu / "python", *arguments]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)
        return done.stdout

    return python_on


def test_the_libraries_see_the_emulated_cpu(python_on, cpu):
    program = (
        "import platform; from numpy._core._multiarray_umath import __cpu_features__ as features;"
        "print(platform.machine(), features['ASIMDDP'])"
    )
    assert python_on(cpu, "-c", program).split() == ["aarch64", str(HAS_DOT_PRODUCT[cpu])]


@pytest.mark.parametrize("name", shipped_models())
def test_a_shipped_model_passes_the_parity_gate(python_on, cpu, name, tmp_path):
    model = ModelFolder.open(name)
    examples = FACES if model.spec.subject == "face" else PEOPLE
    originals = np.stack([load_crop(path, model.spec.input_size) for path in examples])
    crops, _ = augmented_sample(originals, max(BATCH_SIZES))
    scores = {p: score_in_batches(open_runner(model, "cpu", p), crops) for p in ("fp32", "int8")}
    np.savez(tmp_path / "reference.npz", crops=crops, **scores)
    assert "INT8" in python_on(cpu, HERE / "gate.py", name, tmp_path / "reference.npz")


def test_the_cores_tests_pass(python_on, cpu):
    options = ["-q", "-p", "no:cacheprovider", "-k", LEFT_OUT]
    assert "passed" in python_on(cpu, "-m", "pytest", *options, *CORE_TESTS)
