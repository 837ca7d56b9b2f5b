#!/usr/bin/env bash
# Usage: install.sh FOLDER PIP. Makes FOLDER/python: Debian's arm64 Python with the agent's
# dependencies, on an emulated Raspberry Pi 3. It needs no root, and apt's state is its own.
set -euo pipefail
source=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$1"
folder=$(cd "$1" && pwd) pip=$2
root=$folder/root apt=$folder/apt
rm -rf "$root" "$apt" "$folder/packages" "$folder/python"

mkdir -p "$apt/lists/partial" "$apt/archives/partial" "$root/proc"
touch "$apt/status"
arm_apt() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State="$apt" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt" "$@"
}
arm_apt update
arm_apt install --download-only --no-install-recommends python3 libstdc++6
for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
rm -r "$apt"

# onnxruntime reads this, and crashes on the host's.
for ((core = 0; core < $(nproc --all); core++)); do
  printf 'processor\t: %d\nFeatures\t: fp asimd evtstrm crc32 cpuid\nCPU implementer\t: 0x41\n' $core
  printf 'CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: 0xd03\nCPU revision\t: 4\n\n'
done >"$root/proc/cpuinfo"

version=$(readlink "$root/usr/bin/python3")
"$pip" install --quiet --target "$folder/packages" --only-binary=:all: --python-version "${version#python}" \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$source"

# The checkout comes first, so that today's code runs. The installed copy lists the commands.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONPATH='$source:$folder/packages'
exec qemu-aarch64-static -cpu cortex-a53 -L '$root' '$root/usr/bin/python3' -S "\$@"
END
chmod +x "$folder/python"
