# shellcheck shell=bash
# Builds the Dockerfile with buildah, on base images that are made here, so that it needs no daemon and no registry.
# The script that sources this file sets REPO, and WORK for the layers that are kept between builds.

# This is the name that the chart asks for by default.
# shellcheck disable=SC2034 # for the scripts that source this file
DRIVER_IMAGE=docker.io/library/hawser:$(sed -n 's/^appVersion: //p' "$REPO/deploy/helm/hawser/Chart.yaml")
mkdir -p "$WORK/stamps"

# once STEP [FILE...]: run the function STEP, unless it has run since it or one of the files last changed.
once() {
  local stamp=$WORK/stamps/$1 sum start=$SECONDS
  sum=$(declare -f "$1" | cat - "${@:2}" | sha256sum)
  [ ! -e "$stamp" ] || [ "$(<"$stamp")" != "$sum" ] || return 0
  "$1"
  echo "$sum" >"$stamp"
  echo "$1: $((SECONDS - start))s" >&2
}

# buildah with its own store, and with mounts that end when it does.
buildah() {
  unshare --mount buildah --root "$WORK/buildah/root" --runroot "$WORK/buildah/run" --storage-driver overlay "$@"
}

# build_dockerfile ARGS...: build the project's Dockerfile on the stand-ins for its base images.
build_dockerfile() {
  buildah bud --quiet --layers --force-rm --pull-never --network host --volume "$(go env GOROOT):/host/go:ro" \
    --volume "$(go env GOMODCACHE):/host/modules:ro" --volume "$(go env GOCACHE):/host/cache" \
    --build-arg "TARGETARCH=$(go env GOARCH)" --build-arg GO_IMAGE=localhost/golang:dev \
    --build-arg BASE_IMAGE=localhost/debian:dev "$@" "$REPO" >/dev/null
}

# Stand-ins for the Dockerfile's base images: Debian as its slim image has it, and the same with
# an environment that points at this machine's Go, which build_dockerfile mounts.
build_base_images() {
  local container
  unshare --mount mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' --dpkgopt='path-include=/usr/share/doc/*/copyright' \
    trixie "$WORK/debian.tar" >/dev/null
  container=$(buildah from scratch)
  buildah add -q "$container" "$WORK/debian.tar" /
  rm "$WORK/debian.tar"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit -q --rm "$container" localhost/debian:dev >/dev/null

  container=$(buildah from --pull-never localhost/debian:dev)
  buildah config --env PATH=/host/go/bin:/usr/bin --env GOMODCACHE=/host/modules --env GOCACHE=/host/cache \
    --env GOPROXY=off "$container"
  buildah commit -q --rm "$container" localhost/golang:dev >/dev/null
}

# The slow half of the driver's image. Its layers are kept for later builds.
build_tools_stage() { build_dockerfile --target tools -t localhost/hawser-tools:dev; }

prepare_image() {
  "$REPO/scripts/need-packages" "Building the image" buildah debian-archive-keyring mmdebstrap runc
  once build_base_images
  once build_tools_stage "$REPO"/{Dockerfile,deploy/image/{collect-tools.sh,python-files.py}} \
    "$WORK/stamps/build_base_images"
}
