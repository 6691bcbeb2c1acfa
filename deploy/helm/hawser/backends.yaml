# What each kind of store needs of the chart.
#
#   can:       what its controller does. A sidecar exits if the driver cannot do its job, so it runs only when a store can.
#   fsType:    set in its StorageClass, without which kubelet ignores a pod's fsGroup.
#   hostPaths: mounted in the node pod at the same path. They are made if they are missing.
#   iscsiadm:  the node runs the host's iscsiadm.
#   mounts:    the controller mounts the store, so it needs privileges and the host's network.
local:
  can: [provision, grow, snapshot]
lvm: # a local store with a volumeGroup
  can: [provision, grow, snapshot]
  hostPaths:
    /etc/lvm: {}
    /run/lvm: {}
    /run/lock/lvm: {}
    /lib/modules: {readOnly: true}
nfs:
  can: [provision, grow, snapshot]
  mounts: true
iscsi:
  iscsiadm: true
targetd: # an iscsi store with targetd
  can: [provision, grow, snapshot]
  fsType: ext4
  iscsiadm: true
rbd:
  can: [provision, grow, snapshot, changedBlocks]
  fsType: ext4
  hostPaths:
    /lib/modules: {readOnly: true}
scaleio:
  can: [provision, grow, snapshot, groupSnapshot, modify]
  fsType: ext4
portworx:
  can: [provision, grow, snapshot, modify]
  fsType: ext4
  hostPaths:
    /var/lib/osd/mounts: {mountPropagation: HostToContainer}
flocker:
  can: [provision]
  fsType: ext4
  hostPaths:
    /flocker: {mountPropagation: HostToContainer}
