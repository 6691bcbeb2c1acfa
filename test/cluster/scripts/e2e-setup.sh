#!/bin/bash
# Builds Kubernetes' external storage suite, and the image that its pods run. Steps that are current are skipped.
. "$(dirname "$0")/lib.sh"
cd "$HERE/../e2e"
out=$WORK/e2e

build_e2e() {
  quick_go test -c -vet=off -o "$out/e2e.test" .
  quick_go build -o "$out/" tool
}

build_agnhost_image() {
  image localhost/agnhost:dev localhost/debian:dev "$out/agnhost" --cmd pause --entrypoint '["/agnhost"]' 2>/dev/null
  rm -rf "$WORK/images/e2e"
  save_image e2e localhost/agnhost:dev
}

once build_e2e go.mod e2e_test.go
once build_agnhost_image "$WORK"/stamps/build_{e2e,base_images}
