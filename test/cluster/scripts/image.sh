#!/bin/bash
# Builds the driver's image, under the name that the chart's defaults ask for, the attacher's, and the kubectl plugin.
# If the cluster is up, its nodes get the images; pods use them when they next start.
. "$(dirname "$0")/lib.sh"
attacher=$(realpath -e "${HAWSER_ATTACHER:-$WORK/sidecars/attacher}")
cd "$REPO"

go build -o "$WORK/bin/" ./cmd/kubectl-hawser
deploy/image/build.sh "$WORK/images/driver/hawser.tar" "$WORK"
program_image localhost/attacher:dev "$attacher"
save_image driver localhost/attacher:dev

[ -e "$STATE/up" ] || exit 0
load_images driver
load_into_guests "$DRIVER_IMAGE"
