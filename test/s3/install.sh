#!/bin/bash
# Installs SeaweedFS, and restic for the benchmarks, unless the cache has them. Prints their directory.
set -euo pipefail
dir=${XDG_CACHE_HOME:-$HOME/.cache}/hawser/backup-tools
mkdir -p "${dir%/*}"
exec 9>"$dir.lock" && flock 9
[ -x "$dir/bin/weed" ] || micromamba create -y -q -p "$dir" -c conda-forge seaweedfs=4.18 restic=0.18.1 >&2
echo "$dir/bin"
