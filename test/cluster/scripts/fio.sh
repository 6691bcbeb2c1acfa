#!/bin/bash
# Gives a guest the image localhost/fio:dev, which has this machine's fio. Usage: fio.sh NODE
. "$(dirname "$0")/lib.sh"
root=$WORK/rootfs-fio
rm -rf "$root"
install -D /usr/bin/fio "$root/bin/fio"
ldd /usr/bin/fio | grep -o '/[^ ]*' | xargs cp --parents -t "$root"
image localhost/fio:dev localhost/busybox:dev "$root"
load_into_guest "$1" localhost/fio:dev
