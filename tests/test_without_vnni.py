import json
import platform
import shutil
import subprocess

import pytest
from support import DROPNET, PEOPLE


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="It needs x86-64 and Debian's qemu-user.",
)
def test_int8_does_not_saturate_on_a_cpu_without_vnni(tagger):
    command = ["qemu-x86_64", "-cpu", "Haswell", *DROPNET, "tag", *PEOPLE[:4], "-m", "pedestrian"]
    emulated = subprocess.check_output([*command, "--device", "cpu", "--precision", "int8"])
    for line, native in zip(emulated.splitlines(), tagger.tag(PEOPLE[:4]), strict=True):
        assert json.loads(line)["scores"] == pytest.approx(native.scores, abs=0.005)
