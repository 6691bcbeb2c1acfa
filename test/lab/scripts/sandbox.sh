#!/bin/bash
# sandbox.sh TREE BOOT SOURCE SCRATCH: makes SCRATCH/root the root that the tests and servers run in.
set -euo pipefail
tree=$1 boot=$2 source=$3 scratch=$4 root=$4/root

mkdir "$root" "$scratch"/{tmp,work,lab/log}
mount --bind -o ro "$tree" "$root"
mount --make-private "$root" # or what follows would appear in the tree too
mount --bind -o ro "$boot" "$root/boot/lab"
mount --bind -o ro "$source" "$root/src"
mount --bind "$scratch/lab" "$root/lab"
mount --bind "$scratch/lab/bin" "$root/usr/local/bin"
mount --bind "$scratch/tmp" "$root/tmp"
mount --bind "$scratch/work" "$root/var/tmp"
[ -z "${HAWSER_LAB_VAULT:-}" ] || mount --bind -o ro "$HAWSER_LAB_VAULT" "$root/opt"
mount --bind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sys "$root/sys"
for dir in run srv var/lib/nfs; do mount -t tmpfs -o size=2G tmpfs "$root/$dir"; done

{
  echo '127.0.0.1 localhost'
  echo '192.0.2.1 lab'
  for node in 1 2 3; do echo "192.0.2.1$node node$node"; done
} >"$root/lab/hosts"
echo lab >/proc/sys/kernel/hostname

chroot "$root" ip -batch - <<END
link set lo up
link add br0 address 52:54:00:00:00:ff up type bridge mcast_snooping 0
addr add 192.0.2.1/24 dev br0
addr add 198.51.100.1/24 dev br0
addr add 203.0.113.1/24 dev br0
addr add 2001:db8::1/64 dev br0 nodad
$(for node in 1 2 3; do printf '%s\n' "tuntap add tap$node mode tap" "link set tap$node master br0 up"; done)
END
