stores:
  rbd-encrypted:
    backend: rbd
    monitors: [192.0.2.1]
    namespace: encrypted
    user: hawser
    secretName: rbd-encrypted
    storageClass: {parameters: {encrypted: "true"}}
