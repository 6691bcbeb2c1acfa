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
  - fence
  - grow
  - provision
  - snapshot
scaleio:
  can:
  - fence
  - groupSnapshot
  - grow
  - modify
  - provision
  - snapshot
targetd:
  can:
  - fence
  - grow
  - provision
  - snapshot
