"""Docker and Buildah, behind the few calls that the check makes."""

import json
import os
import re
import subprocess
from pathlib import Path


def output_of(*command, cwd=None):
    command = list(map(str, command))
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout.strip()


class Docker:
    def __init__(self, folder):
        self._images = []

    def build(self, image, file, context, *options):
        output_of("docker", "build", "-t", image, "-f", file, *options, context)
        self._images.append(image)

    def config(self, image):
        return json.loads(output_of("docker", "inspect", "--format={{json .Config}}", image))

    def command(self, image, options, program, *arguments):
        """The command line that runs a program in the image, on the host's network."""
        start = ["docker", "run", "--rm", "--network=host", "--cap-drop=ALL", *options]
        return [*start, f"--entrypoint={program}", image, *arguments]

    def close(self):
        for image in self._images:
            output_of("docker", "rmi", image)


class Buildah:
    """It keeps a store of its own, and needs neither a registry nor a container runtime."""

    def __init__(self, folder):
        assert os.geteuid() == 0, (
            "Buildah's check needs root. Or run: make image-check ENGINE=docker"
        )
        # With no driver named, it takes overlay where that works, and else the slower vfs.
        (settings := folder / "storage.conf").write_text(
            f'[storage]\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
        )
        os.environ.update(
            CONTAINERS_STORAGE_CONF=str(settings),
            BUILDAH_ISOLATION="chroot",
            BUILDAH_FORMAT="docker",
        )
        output_of(Path(__file__).with_name("stand_in_base.sh"), "stand-in")

    def build(self, image, file, context, *options):
        base = re.search(r"^FROM (python:\S+)", file.read_text(), re.MULTILINE)[1]
        output_of("buildah", "tag", "stand-in", f"docker.io/library/{base}")
        output_of("buildah", "build", "--pull-never", "-t", image, "-f", file, *options, context)
        output_of("buildah", "from", "--pull-never", f"--name={image}", image)

    def config(self, image):
        return json.loads(output_of("buildah", "inspect", "--type=image", image))["Docker"][
            "config"
        ]

    def command(self, image, options, program, *arguments):
        return ["buildah", "run", *options, image, "--", program, *arguments]

    def close(self):
        output_of("buildah", "rm", "--all")
        output_of("buildah", "rmi", "--all", "--force")


ENGINES = {"buildah": Buildah, "docker": Docker}
