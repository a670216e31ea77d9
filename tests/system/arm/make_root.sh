#!/usr/bin/env bash
# Unpacks Debian's Python for arm64 and the wheels for aarch64 into a new folder. In it,
# CPU/python starts that Python on an emulated CPU.
# Usage: make_root.sh FOLDER PYTHON, where PYTHON is one of this machine's that has pip.
set -euo pipefail
folder=$(realpath -m "$1") python=$2 checkout=$(realpath "$(dirname "$0")/../../..")
hash mmdebstrap qemu-aarch64 || { echo "Install Debian's mmdebstrap and qemu-user." >&2; exit 2; }
mkdir "$folder" "$folder/debian"

mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3,libstdc++6,libglib2.0-0 bookworm - | tar -x -C "$folder/debian" --exclude=./dev

# The core, the service, and what the chosen tests import. dropnet itself runs from the checkout.
"$python" -m pip install --quiet --no-compile --target "$folder/packages" --only-binary=:all: \
    --python-version 3.11 --platform=manylinux2014_aarch64 \
    $(printf -- '--platform=manylinux_2_%s_aarch64 ' {17..36}) \
    "$checkout[calibrate,heic,serve,video]" pytest
rm -r "$folder"/packages/dropnet

add_cpu() {
    local name=$1 part=$2 features=$3 root=$folder/$1
    mkdir -p "$root/proc"
    ln -s ../debian/lib ../debian/usr "$root"
    # QEMU would show the host's file, on which ONNX Runtime crashes.
    for ((core = 0; core < $(nproc --all); core++)); do
        printf '%s\t: %s\n' processor "$core" Features "$features" "CPU implementer" 0x41 \
            "CPU architecture" 8 "CPU variant" 0x0 "CPU part" "$part" "CPU revision" 0
        echo
    done >"$root/proc/cpuinfo"
    # With -0, this script is sys.executable, so the processes that a test starts are emulated too.
    cat >"$root/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/debian/usr" PYTHONPATH="$checkout/src:$folder/packages"
unset PYTHONDONTWRITEBYTECODE
exec qemu-aarch64 -cpu $name -L "$root" -0 "$root/python" "$folder/debian/usr/bin/python3.11" "\$@"
END
    chmod +x "$root/python"
}
add_cpu cortex-a72 0xd08 "fp asimd aes pmull sha1 sha2 crc32 cpuid"
add_cpu cortex-a76 0xd0b "fp asimd aes pmull sha1 sha2 crc32 cpuid atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
