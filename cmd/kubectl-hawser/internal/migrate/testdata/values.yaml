static:
  iscsi: true
  localPaths:
  - /mnt/disks
  nfs: true
stores:
  flocker:
    backend: flocker
    endpoint: https://fill-me-in.invalid:4523
    secretDir: /etc/hawser/secrets/flocker
  portworx:
    backend: portworx
    endpoint: http://portworx-service.kube-system:9021
  rbd-kube-f0e749ca:
    backend: rbd
    monitors:
    - 192.0.2.1:6789
    - 192.0.2.2:6789
    pool: kube
    storageClass:
      create: false
    user: admin
  rbd-rbd-85ca95dd:
    backend: rbd
    monitors:
    - '[2001:db8::1]:6789'
    pool: rbd
    secretDir: /etc/hawser/secrets/rbd-rbd-85ca95dd
    user: admin
  scaleio-sp1-7e8216c6:
    backend: scaleio
    gateway: https://gw.example
    insecureSkipVerify: true
    protectionDomain: pd1
    storageClass:
      create: false
    storagePool: sp1
    system: s1
