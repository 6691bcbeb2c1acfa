#!/bin/bash
# servers.sh NAME runs a server until it is killed, setting it up first if it is new.
# servers.sh NAME_ready succeeds once it serves.
set -euo pipefail

tgt() { exec tgtd -f; }
tgt_ready() { tgtadm --mode system --op show; }

nfs() {
  mkdir -p /run/{ganesha,rpcbind} /var/lib/nfs/{sm,sm.bak}
  rpcinfo -p 127.0.0.1 &>/dev/null || { rpcbind && rpc.statd --no-notify; }
  cat >/run/ganesha.conf <<END
NFS_CORE_PARAM { Protocols = 3, 4; mount_path_pseudo = true; Enable_RQUOTA = false; MNT_Port = 20048; NLM_Port = 32803; }
NFSV4 { Graceless = true; Only_Numeric_Owners = true; RecoveryRoot = /run/ganesha; }
NFS_KRB5 { Active_krb5 = false; }
EXPORT { Export_Id = 1; Path = /srv; Pseudo = /export; Access_Type = RW; Attr_Expiration_Time = 0;
         Squash = No_Root_Squash; SecType = sys; FSAL { Name = VFS; } }
MDCACHE { Dir_Chunk = 0; }
END
  exec ganesha.nfsd -F -f /run/ganesha.conf -L STDOUT -p /run/ganesha.pid
}
nfs_ready() { rpcinfo -T tcp 127.0.0.1 nfs 3 && rpcinfo -T tcp 127.0.0.1 mountd 3; }

vault() {
  cat >/run/vault.hcl <<END
storage "file" { path = "/tmp/vault" }
listener "tcp" { address = "192.0.2.1:8200", tls_disable = true }
disable_mlock = true
END
  HOME=/tmp exec /opt/vault server -config /run/vault.hcl
}
vault_ready() { : </dev/tcp/192.0.2.1/8200; }

mon() {
  [ -d /lab/ceph ] || new_ceph
  exec ceph-mon -i a -f
}
mon_ready() { [ -S /run/ceph/ceph-mon.a.asok ] && ceph --connect-timeout 60 fsid; }

mgr() { exec ceph-mgr -i a -f; }
mgr_ready() { :; }

osd() {
  if [ ! -e /tmp/ceph-osd/ready ]; then
    local id
    id=$(</proc/sys/kernel/random/uuid)
    ceph osd new "$id"
    ceph osd pool create rbd 8
    ceph-osd -i 0 --mkfs --osd-uuid "$id"
  fi
  exec ceph-osd -i 0 -f
}
osd_ready() { [ -e /tmp/ceph-osd/ready ] && timeout 100 rbd pool init rbd && timeout 100 rados -p rbd ls; }

# One monitor, manager and OSD, with cephx. The OSD keeps its data in memory, and saves it at SIGTERM.
new_ceph() {
  mkdir -p /lab/ceph /run/ceph/{mon,mgr} /tmp/ceph-osd
  cat >/lab/ceph/ceph.conf <<END
[global]
fsid = $(</proc/sys/kernel/random/uuid)
mon host = [v2:192.0.2.1:3300,v1:192.0.2.1:6789]
public network = 192.0.2.0/24
keyring = /lab/ceph/keyring
log file = /lab/log/ceph-\$name.log
mon cluster log file = /lab/log/ceph.log
mon data = /run/ceph/mon
mgr data = /run/ceph/mgr
osd data = /tmp/ceph-osd
osd objectstore = memstore
osd fast shutdown = false
# Memory passes for a spinning disk, which rests 5 s between deleted snapshots: longer than a test waits for them to go.
osd snap trim sleep hdd = 0
memstore device bytes = 4294967296
osd pool default size = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
mon allow pool delete = true
mon warn on pool no redundancy = false
auth allow insecure global id reclaim = false
paxos propose interval = 0.05
mgr initial modules = iostat
[client]
log file =
admin socket =
END
  key() { ceph-authtool /lab/ceph/keyring --gen-key -n "$@"; }
  key mon. --create-keyring --cap mon 'allow *'
  key client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
  key mgr.a --cap mon 'allow profile mgr' --cap osd 'allow *'
  key osd.0 --cap mon 'allow profile osd' --cap osd 'allow *' --cap mgr 'allow profile osd'
  ceph-mon -i a --mkfs
}

"$1"
