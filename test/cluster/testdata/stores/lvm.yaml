stores:
  lvm: {backend: local, volumeGroup: lab, thinPool: pool}
