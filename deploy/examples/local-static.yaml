# A directory that exists on one node. The chart needs `static: {localPaths: [/mnt/disks]}`.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: worker-1-ssd1
spec:
  capacity:
    storage: 100Gi
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Retain
  storageClassName: ""
  csi:
    driver: local.csi.hawser.io
    volumeHandle: worker-1-ssd1
    volumeAttributes:
      backend: local
      path: /mnt/disks/ssd1
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: local.csi.hawser.io/node, operator: In, values: [worker-1]}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ssd1
  namespace: default
spec:
  storageClassName: ""
  volumeName: worker-1-ssd1
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
