#!/usr/bin/env bash
# check_platform.sh windows|arm [pytest's flags]: cross-compile a wheel into dist/, install it for that platform's Python,
# and run tests/other_platform.py there, under Wine or qemu. $CPU_VARIANTS may name fewer variants than all.
set -euo pipefail
cd "$(dirname "$0")/.."
target=$1
shift
python=$PWD/.venv/bin/python
root=${XDG_CACHE_HOME:-$HOME/.cache}/sdrt/check-$target
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
mkdir -p "$root"

install_packages() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  $sudo apt-get update -qq
  $sudo apt-get install -qq --no-install-recommends "$@" >/dev/null
}

from_conda_forge() {  # folder, package, platform
  "$python" -c 'import sys, pathlib; from builder import conda_forge
conda_forge.install(pathlib.Path(sys.argv[1]), [sys.argv[2]], sys.argv[3])' "$@"
}

install_packages g++ python3-venv
make --no-print-directory setup .venv/.oracles

if [ "$target" = windows ]; then
  install_packages g++-mingw-w64-x86-64-posix wine wine64 xvfb xauth libvulkan1
  platforms=(win_amd64)
  # Wine 8's own ucrtbase lacks functions that NumPy needs. conda-forge's Python brings Microsoft's.
  export WINEPREFIX=$root/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe=d;ucrtbase=n,b"
  from_conda_forge "$root/python" python=3.11 win-64
  # Packages that are written in Rust take random numbers from a library that Wine 8 lacks.
  echo 'char SystemFunction036(void *, unsigned); int ProcessPrng(void * to, unsigned n) { return SystemFunction036(to, n); }' |
    x86_64-w64-mingw32-gcc-posix -shared -x c - -ladvapi32 -o "$root/python/bcryptprimitives.dll"
  site=$root/python/Lib/site-packages
  # Mesa's software driver, which ggml would pass over. Debian's takes minutes to compile each shader for attention.
  from_conda_forge "$root/vulkan" mesa-lavapipe linux-64
  VK_ICD_FILENAMES=$(echo "$root"/vulkan/share/vulkan/icd.d/*.json)
  export VK_ICD_FILENAMES GGML_VK_VISIBLE_DEVICES=0 GGML_VK_DISABLE_COOPMAT=1  # whose products it gets wrong
  their_python=(xvfb-run --auto-servernum wine "$root/python/python.exe")  # Wine reaches Vulkan through X
else
  install_packages g++-aarch64-linux-gnu qemu-user
  platforms=(manylinux_2_36_aarch64 manylinux_2_34_aarch64 manylinux_2_28_aarch64 manylinux2014_aarch64)
  if [ ! -d "$root/system" ]; then
    mkdir -p "$root"/apt/{lists,archives}/partial
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures::=arm64 -o Debug::NoLocking=1 -o APT::Sandbox::User=root
      -o Dir::State::status=/dev/null -o Dir::State::lists="$root/apt/lists" -o Dir::Cache="$root/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1 libatomic1
    for package in "$root"/apt/archives/*.deb; do dpkg -x "$package" "$root/system.partial"; done
    mv "$root/system.partial" "$root/system"
  fi
  site=$root/site
  cat > "$root/python" <<END
#!/bin/sh
PYTHONHOME='$root/system/usr' PYTHONPATH='$site' exec qemu-aarch64 -L '$root/system' -0 "\$0" '$root/system/usr/bin/python3' "\$@"
END
  chmod +x "$root/python"
  their_python=("$root/python")
  export QEMU_CPU=neoverse-n1  # with no SVE or signed pointers, which are slow to emulate
fi

rm -f dist/sdrt-*-"${platforms[0]}".whl
settings=(build-dir="$root/build" wheel.tags="py3-none-${platforms[0]}" cmake.define.SDRT_BUILD_FLAGS="--target $target"
  cmake.define.SDRT_CPU_VARIANTS="${CPU_VARIANTS:-all}")
"$python" -m pip wheel --quiet --no-deps --wheel-dir dist "${settings[@]/#/--config-settings=}" .
"$python" -m pip install --quiet --upgrade --target "$site" "${platforms[@]/#/--platform=}" --python-version 3.11 \
  --only-binary :all: "$(echo dist/sdrt-*-"${platforms[0]}".whl)[serve]" pytest colorama

"$python" tests/platform_samples.py "$root/samples"
cp tests/other_platform.py tests/f16_range_cases.py "$root/samples"
cd "$root/samples"
"${their_python[@]}" -m pytest --verbose --durations 5 other_platform.py "$@" </dev/null 2>&1 | cat  # Wine needs pipes
