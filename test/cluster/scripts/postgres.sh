#!/bin/bash
# Gives the native nodes the image localhost/postgres:dev, which has this machine's PostgreSQL and pgbench.
. "$(dirname "$0")/lib.sh"
root=$WORK/rootfs-postgres bin=/usr/lib/postgresql/15/bin
files=("$bin"/{initdb,postgres,pg_isready,psql,pgbench} "$bin"/../lib/{plpgsql,dict_snowball}.so)
rm -rf "$root"
mkdir -p "$root/etc"
echo postgres:x:70:70::/tmp:/bin/sh >"$root/etc/passwd"
ldd "${files[@]}" | grep -o '/[^ ]*\.so[^ :]*' | sort -u | xargs cp --parents -t "$root"
cp -r --parents -t "$root" "${files[@]}" /usr/share/postgresql/15 /usr/share/zoneinfo/{UTC,Etc}
image localhost/postgres:dev localhost/busybox:dev "$root" --env "PATH=$bin:/bin" --env PGHOST=/tmp --user 70:70
save_image postgres localhost/postgres:dev
load_images postgres
