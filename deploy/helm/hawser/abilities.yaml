# Made by `make manifests` from what the adapters state. Do not edit.
flocker:
  can:
  - provision
  directories: true
  needsSecret: true
  parameters:
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    keyService: ""
    mkfsOptions: ""
    profile: gold, silver, bronze
    standbyEvery: ""
    store: ""
    subPath: ""
iscsi:
  parameters:
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    iqn: ""
    keyService: ""
    mkfsOptions: ""
    reservations: true, false
    standbyEvery: ""
    store: ""
    subPath: ""
    wwid: ""
  trims: true
local:
  can:
  - changedBlocks
  - groupSnapshot
  - grow
  - provision
  - snapshot
  nodeLocal: true
  parameters:
    allowDiscards: true, false
    allowFuzzyCopy: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    keyService: ""
    layout: image, directory
    mkfsOptions: ""
    restoreFrom: ""
    sectorSize: 512, 4096
    standbyEvery: ""
    store: ""
    subPath: ""
  trims: true
lvm:
  can:
  - changedBlocks
  - groupSnapshot
  - grow
  - provision
  - snapshot
  nodeLocal: true
  parameters:
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    keyService: ""
    mkfsOptions: ""
    restoreFrom: ""
    standbyEvery: ""
    store: ""
    subPath: ""
  trims: true
nfs:
  can:
  - grow
  - provision
  - snapshot
  directories: true
  parameters:
    allowDiscards: true, false
    allowFuzzyCopy: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    keyService: ""
    mkfsOptions: ""
    mountPermissions: ""
    onDelete: delete, retain, archive
    path: ""
    restoreFrom: ""
    server: ""
    share: ""
    standbyEvery: ""
    store: ""
    subDir: ""
    subPath: ""
portworx:
  can:
  - grow
  - modify
  - provision
  - snapshot
  parameters:
    aggregation_level: ""
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    block_size: ""
    cow_ondemand: true, false
    encrypted: true, false
    ephemeral: true, false
    fastpath: true, false
    fs: ext4, xfs, none
    fsType: ""
    group: ""
    io_priority: low, medium, high, 1, 2, 3
    io_profile: auto, auto_journal, cms, db, db_remote, journal, none, random, sequential,
      sync_shared
    io_throttle_rd_bw: ""
    io_throttle_rd_iops: ""
    io_throttle_wr_bw: ""
    io_throttle_wr_iops: ""
    iopsLimit: ""
    journal: true, false
    keyService: ""
    labels: ""
    mkfsOptions: ""
    nodes: ""
    nodiscard: true, false
    priority_io: low, medium, high, 1, 2, 3
    repl: ""
    restoreFrom: ""
    secret_key: ""
    secure: true, false
    shared: true, false
    sharedv4: true, false
    snap_interval: ""
    snap_schedule: ""
    standbyEvery: ""
    sticky: true, false
    store: ""
    subPath: ""
rbd:
  can:
  - changedBlocks
  - fence
  - grow
  - provision
  - snapshot
  needsSecret: true
  parameters:
    adminId: ""
    adminSecretName: ""
    adminSecretNamespace: ""
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    imageFeatures: layering, deep-flatten, exclusive-lock, object-map, fast-diff
    imageFormat: "2"
    iopsLimit: ""
    keyService: ""
    keyring: ""
    mapOptions: alloc_size, compression_hint, crush_location, lock_timeout, ms_mode,
      notcp_nodelay, notrim, osd_idle_ttl, osdkeepalive, queue_depth, read_from_replica,
      rxbounce
    mkfsOptions: ""
    monitors: ""
    pool: ""
    restoreFrom: ""
    standbyEvery: ""
    store: ""
    subPath: ""
    userId: ""
    userSecretName: ""
    userSecretNamespace: ""
  trims: true
scaleio:
  can:
  - fence
  - groupSnapshot
  - grow
  - modify
  - provision
  - snapshot
  needsSecret: true
  parameters:
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    gateway: ""
    iopsLimit: ""
    keyService: ""
    mkfsOptions: ""
    protectionDomain: ""
    restoreFrom: ""
    standbyEvery: ""
    storageMode: ThinProvisioned, ThickProvisioned
    storagePool: ""
    store: ""
    subPath: ""
    system: ""
  trims: true
targetd:
  can:
  - fence
  - grow
  - provision
  - snapshot
  needsSecret: true
  parameters:
    allowDiscards: true, false
    bandwidthLimitInKbps: ""
    encrypted: true, false
    fsType: ""
    iopsLimit: ""
    iqn: ""
    keyService: ""
    mkfsOptions: ""
    pool: ""
    restoreFrom: ""
    standbyEvery: ""
    store: ""
    subPath: ""
  trims: true
