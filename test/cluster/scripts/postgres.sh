#!/bin/bash
# Gives the native nodes the image localhost/postgres:dev, which has this machine's PostgreSQL and pgbench.
# It also stands in for the image postgres:15, which the tutorial names and these nodes cannot pull.
. "$(dirname "$0")/lib.sh"
root=$WORK/rootfs-postgres bin=/usr/lib/postgresql/15/bin
files=("$bin"/{initdb,postgres,pg_isready,psql,pgbench} "$bin"/../lib/{plpgsql,dict_snowball}.so)
rm -rf "$root"
mkdir -p "$root/etc"
printf 'postgres:x:%s::/tmp:/bin/sh\n' 70:70 999:999 >"$root/etc/passwd"
cat >"$root/start" <<'END'
[ -e "$PGDATA/PG_VERSION" ] || initdb
chmod 0700 "$PGDATA"
exec postgres -k /tmp
END
ldd "${files[@]}" | grep -o '/[^ ]*\.so[^ :]*' | sort -u | xargs cp --parents -t "$root"
cp -r --parents -t "$root" "${files[@]}" /usr/share/postgresql/15 /usr/share/zoneinfo/{UTC,Etc}
image localhost/postgres:dev localhost/busybox:dev "$root" --env "PATH=$bin:/bin" --env PGHOST=/tmp --user 70:70 \
  --cmd 'sh -e /start' --stop-signal SIGINT
save_image postgres localhost/postgres:dev
load_images postgres
for node in $(<"$STATE/natives"); do
  on "$node" ctr -n k8s.io images tag --force localhost/postgres:dev docker.io/library/postgres:15 >/dev/null
done
