snapshots: {enabled: true}
stores:
  local:
    storageClass: {name: hawser-xfs, fsType: xfs}
