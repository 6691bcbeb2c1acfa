# Made by `make manifests` from what the adapters state. Do not edit.
flocker:
  can:
  - provision
iscsi: {}
local:
  can:
  - grow
  - provision
  - snapshot
  nodeLocal: true
lvm:
  can:
  - grow
  - provision
  - snapshot
  nodeLocal: true
nfs:
  can:
  - grow
  - provision
  - snapshot
portworx:
  can:
  - grow
  - modify
  - provision
  - snapshot
rbd:
  can:
  - changedBlocks
  - grow
  - provision
  - snapshot
scaleio:
  can:
  - groupSnapshot
  - grow
  - modify
  - provision
  - snapshot
targetd:
  can:
  - grow
  - provision
  - snapshot
