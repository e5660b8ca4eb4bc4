#!/usr/bin/env bash
# Sets up enough of ROCm on Debian 12 to compile the AMD kernels. It needs root and micromamba.
# Debian's hipcc is left out, because it would upgrade libc.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(clang-19 clang-tools-19 lld-19 libamdhip64-dev)
if ! dpkg --status "${packages[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  apt-get install -qq --yes --no-install-recommends "${packages[@]}"
fi
if [ ! -d build/rocm-libraries ]; then
  micromamba create --quiet --yes --no-deps --prefix "$PWD/build/rocm-libraries" \
    --channel conda-forge rocm-device-libs=6.4.3
fi
