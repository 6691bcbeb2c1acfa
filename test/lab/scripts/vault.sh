#!/bin/bash
# Installs Vault from conda-forge, unless the cache has it, and prints its directory.
set -euo pipefail
version=2.0.1
dir=${XDG_CACHE_HOME:-$HOME/.cache}/hawser/vault-$version

if [ ! -x "$dir/bin/vault" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is not on PATH; install it to get Vault" >&2 && exit 1; }
  micromamba create -y -q -p "$dir" --override-channels -c conda-forge "vault=$version" >&2
fi
echo "$dir/bin"
