#!/bin/bash
# guest.sh N [QEMU OPTIONS...] runs guest N until it is killed, making its disks first if it is new.
set -euo pipefail
n=$1 disk=/tmp/node$1

if [ ! -e "$disk.root" ]; then
  truncate -s 8G "$disk.blank"
  qemu-img create -q -f qcow2 -F raw -b /boot/lab/root.img "$disk.root"
fi

# With no_timer_check the kernel does not take a starved emulator for a broken timer.
# With norandmaps a program has the same addresses at each start, so QEMU reuses its translations.
kernel="console=ttyS0 quiet panic=-1 no_timer_check norandmaps mitigations=off cryptomgr.notests net.ifnames=0 node=$n"
# A starved guest can mistime the TSC, and its clock then runs ten times too fast. It reads the host's TSC,
# whose rate in MHz is half the host's BogoMIPS.
kernel+=" tsc_early_khz=$(awk '/^bogomips/ { printf "%d", $3 * 500; exit }' /proc/cpuinfo)"

exec qemu-system-x86_64 -accel tcg -cpu Nehalem,+rdrand -m 1024 -nodefaults -display none -no-reboot -serial stdio \
  -kernel /boot/lab/vmlinux -initrd /boot/lab/initrd -append "$kernel ${KERNEL_OPTIONS:-}" \
  -drive "file=$disk.root,format=qcow2,if=virtio,cache=unsafe,discard=unmap" \
  -drive "file=$disk.blank,format=raw,if=virtio,cache=unsafe,discard=unmap" \
  -virtfs local,path=/lab,mount_tag=lab,security_model=none \
  -netdev "tap,id=net,ifname=tap$n,script=no,downscript=no" \
  -device "virtio-net-pci,netdev=net,mac=52:54:00:00:00:0$n,romfile=" "${@:2}"
