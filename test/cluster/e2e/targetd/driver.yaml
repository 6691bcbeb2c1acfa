StorageClass: {FromExistingClassName: hawser-targetd}
SnapshotClass: {FromExistingClassName: hawser-network}
DriverInfo:
  Name: csi.hawser.io
  SupportedMountOption: {noatime: {}}
  SupportedSizeRange: {Min: 256Mi}
  Capabilities:
    block: true
    capReadOnlyMany: true
    controllerExpansion: true
    exec: true
    fsGroup: true
    multipods: true
    nodeExpansion: true
    offlineExpansion: true
    onlineExpansion: true
    persistence: true
    pvcDataSource: true
    readWriteOncePod: true
    snapshotDataSource: true
Timeouts: # for emulated nodes
  PodStart: 15m
  PodStartShort: 10m
  PodDelete: 15m
  ClaimProvision: 15m
  DataSourceProvision: 15m
  PVDelete: 15m
  SnapshotCreate: 15m
  SnapshotDelete: 15m
