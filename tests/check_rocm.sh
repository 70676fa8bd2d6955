#!/usr/bin/env bash
# Install sdrt for gfx1100 with Debian unstable's ROCm, and test it against the real libraries. It needs no card.
# Unstable is unpacked into a folder of 6 GB, and entered with bubblewrap.
set -euo pipefail
cd "$(dirname "$0")/.."
root=${XDG_CACHE_HOME:-$HOME/.cache}/sdrt/debian-sid
sudo=$([ "$(id -u)" = 0 ] || echo sudo --preserve-env)

if ! command -v mmdebstrap >/dev/null || ! command -v bwrap >/dev/null; then
  $sudo apt-get update -qq
  $sudo apt-get install -qq --no-install-recommends mmdebstrap bubblewrap debian-archive-keyring >/dev/null
fi

if [ ! -d "$root" ]; then
  mkdir -p "$(dirname "$root")"
  $sudo rm -rf "$root.partial"
  apt-config dump Acquire::Check-Valid-Until Acquire::http Acquire::https > "$root.apt"  # this machine's own settings
  $sudo mmdebstrap --aptopt="$root.apt" --variant=apt \
    --include=hipcc,libamdhip64-dev,librocblas-dev,libhipblas-dev,libhipblaslt-dev,g++,ninja-build,cmake,python3-venv \
    sid "$root.partial"
  $sudo mv "$root.partial" "$root"
fi

network=()
for path in /etc/resolv.conf /etc/hosts /etc/ssl/certs /etc/pip.conf /etc/xdg/pip; do
  network+=(--ro-bind-try "$path" "$path")
done
$sudo bwrap --bind "$root" / --proc /proc --dev /dev --tmpfs /tmp "${network[@]}" --bind "$PWD" /src --chdir /tmp \
  --setenv PATH /usr/bin --setenv XDG_CACHE_HOME /var/cache bash -euc '
  python3 -m venv /venv
  /venv/bin/pip install --verbose "/src[rocm]" pytest \
    -Ccmake.define.SDRT_CPU_VARIANTS=native -Ccmake.define.SDRT_BUILD_FLAGS="--arch gfx1100"
  cp /src/tests/rocm_libraries.py .
  /venv/bin/python -m pytest --verbose rocm_libraries.py'
