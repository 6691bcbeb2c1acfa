# An export that exists, with no store. The chart needs `static: {nfs: true}`.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: media
spec:
  capacity:
    storage: 1Ti
  accessModes: [ReadOnlyMany]
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  mountOptions: [nfsvers=4.1]
  csi:
    driver: csi.hawser.io
    volumeHandle: media
    volumeAttributes:
      backend: nfs
      server: nas.example
      path: /export/media
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: media
  namespace: default
spec:
  storageClassName: ""
  volumeName: media
  accessModes: [ReadOnlyMany]
  resources:
    requests:
      storage: 1Ti
