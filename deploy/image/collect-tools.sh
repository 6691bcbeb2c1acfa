#!/bin/bash
# collect-tools.sh DIRECTORY: copies the programs that Hawser runs out of this Debian system, with what they load,
# their licences, and a list of their packages where scanners look for it.
set -euo pipefail
out=$1

# Missing on purpose: start-statd. A statd that mount.nfs started in the pod would end with it, and NFS 3's locks too.
programs=(
  blkid mount mkfs.ext4 e2fsck resize2fs mkfs.xfs xfs_growfs cryptsetup modprobe
  lvm dmsetup thin_check thin_delta
  mount.nfs rpcinfo
  rbd rados ceph python3
  sh # for a drv_cfg that is a script, and for modprobe's install rules
)
# ldd does not see these: modprobe's unpackers, and the unwinder that a cancelled thread needs.
opened=(/usr/lib/*/{liblzma.so.5,libzstd.so.1,libgcc_s.so.1} /usr/lib/*/ossl-modules/legacy.so)
data=(
  /etc/{debian_version,os-release,passwd,group,nsswitch.conf,protocols,services,rpc,netconfig,mke2fs.conf}
  /etc/lvm/lvm.conf /etc/ssl/certs/ca-certificates.crt /usr/share/common-licenses/*
)

# with_targets: prints each path of its input in its real directory, and each step of the way if it is a link.
with_targets() {
  local path
  while read -r path; do
    while path=$(realpath "${path%/*}")/${path##*/} && echo "$path" && [ -L "$path" ]; do
      path=$(cd "${path%/*}" && realpath --no-symlinks "$(readlink "$path")")
    done
  done | sort -u
}

# libraries: prints what the ELF files among the paths of its input are linked with.
libraries() {
  local path
  while read -r path; do
    [ "$(head -c 4 "$path" | tr -d '\0')" != $'\177ELF' ] || ldd "$path"
  done | awk '/not found/ {print > "/dev/stderr"; exit 1} $2 == "=>" {print $3} $1 ~ /^\// {print $1}' | sort -u
}

mkdir -p "$out"/{dev,etc,proc,run/lock,sys,usr/{bin,lib,sbin,local/bin},var/lib/dpkg}
mkdir -m 1777 "$out/tmp"
ln -s ../run ../run/lock "$out/var/"
ln -s ../proc/self/mounts "$out/etc/mtab"
find /bin /sbin /lib* -maxdepth 0 -type l -exec cp --no-dereference -t "$out" {} +

modules=$("$(dirname "$0")/python-files.py" "$out")
wanted=$(
  for program in "${programs[@]}"; do type -P "$program" || exit; done
  printf '%s\n' "${opened[@]}" "${data[@]}"
  grep '\.so$' <<<"$modules"
)
linked=$(libraries <<<"$wanted")
files=$(printf '%s\n' "$wanted" "$linked" | with_targets)
xargs cp --no-dereference --preserve=mode --parents -t "$out" <<<"$files"
find "$out" -type f -perm /6000 -exec chmod ug-s {} +

# The bundle of certificates is made at installation, so no package lists it.
packages=$({
  echo ca-certificates
  # shellcheck disable=SC2062 # the glob names files; the patterns come from standard input
  printf '%s\n' "$files" "$modules" | grep -lxFf - /var/lib/dpkg/info/*.list | xargs basename -s .list
} | sort -u)
xargs dpkg-query --status <<<"$packages" >"$out/var/lib/dpkg/status"

# The packages of one source have one licence file, which can be of megabytes.
declare -A first
for package in $packages; do
  licence=/usr/share/doc/${package%:*}/copyright
  sum=$(sha256sum <"$licence")
  mkdir -p "$out${licence%/*}"
  if [ -n "${first[$sum]:-}" ]; then ln -s "${first[$sum]}" "$out$licence"; else cp "$licence" "$out$licence"; fi
  : "${first[$sum]:=$licence}"
done
