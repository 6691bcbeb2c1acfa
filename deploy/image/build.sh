#!/bin/bash
# build.sh ARCHIVE [CACHE]: writes the driver's image, for this machine's architecture, as an archive.
set -euo pipefail
archive=$(realpath -m "${1:?usage: build.sh ARCHIVE [CACHE]}")
WORK=$(realpath -m "${2:-${XDG_CACHE_HOME:-$HOME/.cache}/hawser/image}")
REPO=$(realpath "$(dirname "$0")/../..")
. "$(dirname "$0")/lib.sh"

prepare_image
go list -C "$REPO" -deps ./cmd/hawser... >/dev/null # fetches the modules, which the build's container may not
build_dockerfile -t "$DRIVER_IMAGE"
mkdir -p "${archive%/*}"
rm -f "$archive" # buildah does not replace an archive
# buildah would take a colon in the path for the end of the path.
cd "${archive%/*}"
buildah push -q "$DRIVER_IMAGE" "docker-archive:${archive##*/}:$DRIVER_IMAGE"
buildah rmi --prune >/dev/null
