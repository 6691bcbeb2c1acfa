stores:
  portworx:
    backend: portworx
    endpoint: http://10.0.0.254:9021
    storageClass: {fsType: xfs} # the simulator does not grow a mounted ext4
node:
  nodeSelector: {emulated: "false"}
