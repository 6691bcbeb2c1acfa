#!/bin/bash
# Process 1 of a guest. The kernel command line sets $node, and $bare for a guest that boots quickly and has only images.
# shellcheck disable=SC2154
export PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
mount -t tmpfs run /run
mount -t tmpfs bin /usr/local/bin
mount --make-rshared /
mkdir -p /run/lock /run/rpcbind
ln -sfn /proc/self/fd /dev/fd
programs=(/lab/bin/*)
[ -z "$bare" ] || programs=(/lab/bin/{agent,hawser,hawser-watchdog})
cp -r "${programs[@]}" /usr/local/bin # 9p would read them again at every start
echo "node$node" >/proc/sys/kernel/hostname
echo "InitiatorName=iqn.2000-01.test.lab:node$node" >/etc/iscsi/initiatorname.iscsi
ip -batch - <<END
link set lo up
link set eth0 up
addr add 192.0.2.1$node/24 dev eth0
addr add 198.51.100.1$node/24 dev eth0
addr add 203.0.113.1$node/24 dev eth0
addr add 2001:db8::1$node/64 dev eth0 nodad
END
if [ -n "$bare" ]; then
  modprobe loop
else
  /lib/systemd/systemd-udevd --daemon
  modprobe -a loop sd_mod iscsi_tcp dm_multipath dm_service_time
  iscsid
fi
agent "203.0.113.1$node" # bash stays, to reap orphans
exit
