#!/bin/bash
# Runs e2e.sh for some backends, each on a new cluster. With --resume it leaves out those that passed their last run.
# Usage: e2e-all.sh [--resume] "BACKEND..." [GINKGO'S FLAGS...]
. "$(dirname "$0")/lib.sh"
resume=false failed=()
[ "$1" != --resume ] || { resume=true && shift; }
read -ra backends <<<"$1"

for backend in "${backends[@]}"; do
  [ -e "$HERE/../e2e/$backend/driver.yaml" ] || die "there is no backend $backend: use local, nfs, rbd or targetd"
done
$resume || rm -f "${backends[@]/#/$WORK/stamps/passed-e2e-}"
"$HERE/e2e-setup.sh"

for backend in "${backends[@]}"; do
  if [ -e "$WORK/stamps/passed-e2e-$backend" ]; then
    echo "$backend passed in an earlier run"
    continue
  fi
  guests=(--guests)
  [ "$backend" != local ] || guests=()
  "$HERE/with-cluster.sh" "${guests[@]}" "$HERE/e2e.sh" "$backend" "${@:2}" || failed+=("$backend")
done
[ ${#failed[@]} = 0 ] || die "failed: ${failed[*]}"
