stores:
  nfs:
    backend: nfs
    server: 192.0.2.1
    path: /export/nfs
    mountOptions: [nfsvers=4.1]
    storageClass: {fsType: nfs} # without a type, kubelet ignores fsGroup
controller:
  # It mounts the export, and this machine may have no NFS client.
  nodeSelector: {emulated: "true", kubernetes.io/hostname: node2}
