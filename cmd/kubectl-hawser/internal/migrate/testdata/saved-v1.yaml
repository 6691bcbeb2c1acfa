version: 1
cluster: cluster-1
underway: true
persistentVolume:
  inTree:
    apiVersion: v1
    kind: PersistentVolume
    metadata: {name: db}
    spec:
      persistentVolumeReclaimPolicy: Delete
      claimRef: {namespace: shop, name: db, uid: claim-1}
      rbd: {monitors: [192.0.2.1], pool: kube, image: img}
  hawser:
    apiVersion: v1
    kind: PersistentVolume
    metadata: {name: db}
    spec:
      persistentVolumeReclaimPolicy: Delete
      claimRef: {namespace: shop, name: db, uid: claim-1}
      csi: {driver: csi.hawser.io, volumeHandle: "v1:mine:img"}
