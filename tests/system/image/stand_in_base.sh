#!/usr/bin/env bash
# Gives Buildah an image in place of Docker Hub's python:3.11-slim, made from Debian's packages.
# Usage: stand_in_base.sh NAME
set -euo pipefail
hash buildah mmdebstrap || { echo "Install Debian's buildah and mmdebstrap." >&2; exit 2; }
certificates=/etc/ssl/certs/ca-certificates.crt
container=$(buildah from scratch)
root=$(buildah mount "$container")

mmdebstrap --quiet --variant=minbase \
    --include=python3-pip,python3-venv,python-is-python3,ca-certificates bookworm - |
    tar -x -C "$root" --exclude='./dev/*'
rm "$root"/usr/lib/python3*/EXTERNALLY-MANAGED
# pip and uv then trust the package mirrors that this machine trusts.
cp "$certificates" "$root$certificates"
buildah config --env SSL_CERT_FILE="$certificates" --env PIP_CERT="$certificates" \
    --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --quiet --rm "$container" "$1"
