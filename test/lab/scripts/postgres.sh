#!/bin/bash
# postgres.sh ARCHIVE: packs this machine's PostgreSQL and pgbench, with their libraries, for a guest.
set -euo pipefail
home=/usr/lib/postgresql/15
files=("$home"/bin/{initdb,postgres,pg_ctl,pgbench} "$home"/lib/{plpgsql,dict_snowball}.so)
ldd "${files[@]}" | grep -o '/[^ ]*\.so[^ :]*' | sort -u | cut -c 2- |
  tar -C / -chf "$1" --files-from - "${files[@]#/}" usr/share/postgresql/15 usr/share/zoneinfo/{UTC,Etc}
