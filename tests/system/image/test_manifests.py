"""The Kubernetes and Compose files, against schemas that come with their validators."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from support import ROOT

from dropnet.serve.settings import Settings

KEY = "a-key-that-is-long-enough"


def text_of(name):
    return (ROOT / "serve" / name).read_text(encoding="utf-8")


def validate_kubernetes(text, version):
    resources = list(yaml.safe_load_all(text))
    for resource in resources:
        kubernetes_validate.validate(resource, version, strict=True)
    return resources


def compose_errors(text):
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    done = subprocess.run(
        [*command, "--default-filetype=yaml", "-"], input=text, capture_output=True, text=True
    )
    return done.stdout + done.stderr if done.returncode else None


@pytest.mark.parametrize("version", ["1.30", kubernetes_validate.latest_version()])
@pytest.mark.parametrize("name", ["kubernetes.yaml", "kubernetes-gpu.yaml"])
def test_a_kubernetes_file_fits_the_schema_and_a_mistyped_one_does_not(name, version):
    assert validate_kubernetes(text_of(name), version)[0]["kind"] == "Deployment"
    with pytest.raises(kubernetes_validate.ValidationError):
        validate_kubernetes(text_of(name).replace("limits:", "limit:"), version)


def test_the_line_for_ones_own_volume_fits_the_schema():
    text = re.sub(r"emptyDir: \{\}\s+# ", "", text_of("kubernetes.yaml"))
    pod = validate_kubernetes(text, "1.30")[0]["spec"]["template"]["spec"]
    (claimed,) = (volume["name"] for volume in pod["volumes"] if "persistentVolumeClaim" in volume)
    mount = {"name": claimed, "mountPath": "/models", "readOnly": True}
    assert mount in pod["containers"][0]["volumeMounts"]


def test_the_gpu_patch_names_the_deployment_and_container_that_it_changes():
    plain, patch = (
        next(yaml.safe_load_all(text_of(f"kubernetes{suffix}.yaml"))) for suffix in ("", "-gpu")
    )
    (before,), (after,) = (d["spec"]["template"]["spec"]["containers"] for d in (plain, patch))
    assert (patch["metadata"], after["name"]) == (plain["metadata"], before["name"])
    assert after["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_the_compose_file_fits_the_schema_and_a_mistyped_one_does_not():
    text = text_of("compose.yaml")
    assert compose_errors(text) is None
    assert "mem_limits" in compose_errors(text.replace("mem_limit:", "mem_limits:"))


def test_the_variables_that_are_left_empty_mean_the_defaults():
    pod = next(yaml.safe_load_all(text_of("kubernetes.yaml")))["spec"]["template"]["spec"]
    kubernetes = {v["name"]: v["value"] for v in pod["containers"][0]["env"] if "value" in v}
    compose = dict(re.findall(r"(DROPNET_\w+): \$\{\1:-(.*)\}", text_of("compose.yaml")))
    for variables in (kubernetes, compose):
        assert {"DROPNET_MODELS", "DROPNET_DETECTORS"} <= set(variables)
        assert Settings.read(variables | {"DROPNET_API_KEY": KEY}) == Settings(api_keys=(KEY,))
