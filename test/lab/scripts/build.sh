#!/bin/bash
# Builds what the lab runs on, unless the cache has it, and prints two directories:
# a Debian tree, and the kernel, initramfs and disk that guests boot from.
set -euo pipefail

packages=(
  # the guest system
  linux-image-amd64 busybox-static kmod udev mount netbase iproute2 procps xz-utils
  # what a node needs
  e2fsprogs xfsprogs open-iscsi multipath-tools sg3-utils ceph-common nfs-common
  lvm2 thin-provisioning-tools cryptsetup-bin
  # the kernel's own servers, for use in a guest
  targetcli-fb dbus nfs-kernel-server
  # run natively
  qemu-system-x86 qemu-utils nftables tgt ceph-mon ceph-mgr ceph-osd nfs-ganesha nfs-ganesha-vfs
)

digest() { sha256sum | cut -c-12; }
cache=${XDG_CACHE_HOME:-$HOME/.cache}/hawser/lab
tree=$cache/tree-$(echo "${packages[*]}" | digest)

apt_sources() {
  # shellcheck disable=SC2016 # apt expands these
  apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' 'Identifier: Packages' | sort -u
}

build_tree() {
  [ -n "$(apt_sources)" ] || apt-get update -qq
  apt_sources | INITRD=No mmdebstrap --variant=apt --include="${packages[*]}" \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/doc/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    "$(. /etc/os-release && echo "$VERSION_CODENAME")" "$1" -
  : >"$1/etc/resolv.conf"
  ln -sf /lab/hosts "$1/etc/hosts"
  ln -sf /lab/ceph/ceph.conf "$1/etc/ceph/ceph.conf"
  ln -sf /proc/self/mounts "$1/etc/mtab" # Ganesha exports nothing without it
  mkdir -p "$1"/{lab,src,boot/lab}
}

build_boot() {
  local version offset module initramfs=$1/initramfs
  version=$(ls "$tree/lib/modules")
  mkdir -p "$initramfs"/{dev,root}

  # An unpacked kernel boots through PVH, which spares the emulated CPU the decompression.
  offset=$(LC_ALL=C grep -aboP -m1 '\xFD7zXZ\x00' "$tree/boot/vmlinuz-$version" | LC_ALL=C sed -n '1s/:.*//p')
  chroot "$tree" xz -dc --single-stream < <(tail -c "+$((offset + 1))" "$tree/boot/vmlinuz-$version") >"$1/vmlinux"

  # Checking a module's signature and type information is slow under emulation, so hide both.
  find "$tree/lib/modules/$version/kernel"/{block,crypto,fs,lib,net,drivers/{block,md,scsi,target,virtio,net/*.ko}} -name '*.ko' \
    -exec env LC_ALL=C sed -i 's/\x00\.BTF\x00/\x00.off\x00/; s/~Module signature appended~/~Module signature unwanted~/' {} +

  # The initramfs is busybox and the modules that reach the disk and /lab.
  cp "$tree/bin/busybox" "$initramfs"
  {
    echo '#!/busybox sh'
    chroot "$tree" modprobe -S "$version" -a --show-depends virtio_pci virtio_blk virtio_net crc32c_generic ext4 9pnet_virtio 9p |
      awk '$1 == "insmod" && !/crc32c-intel/ && !seen[$2]++ {print $2}' |
      while read -r module; do
        cp "$tree$module" "$initramfs"
        echo "/busybox insmod /${module##*/}"
      done
    echo '/busybox mount -t devtmpfs dev /dev'
    echo '/busybox mount -t ext4 -o noatime /dev/vda /root'
    echo '/busybox mount -t 9p -o trans=virtio,msize=512000,cache=mmap lab /root/lab'
    echo 'exec /busybox switch_root /root /bin/bash /lab/scripts/guest-init.sh'
  } >"$initramfs/init"
  chmod +x "$initramfs/init"
  (cd "$initramfs" && find . | ./busybox cpio -o -H newc) >"$1/initrd"
  rm -r "$initramfs"

  mke2fs -q -t ext4 -d "$tree" "$1/root.img" 8G
}

# once DIRECTORY BUILDER: the directory appears only when it is complete.
once() {
  [ -d "$1" ] && return
  echo "building $1" >&2
  rm -rf --one-file-system "$1.new"
  "$2" "$1.new" >&2
  mv "$1.new" "$1"
}

boot=$tree-boot-$(declare -f build_boot | digest)
"$(dirname "$0")/../../../scripts/need-packages" "The lab" mmdebstrap e2fsprogs >&2
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9
once "$tree" build_tree
once "$boot" build_boot
printf '%s\n' "$tree" "$boot"
