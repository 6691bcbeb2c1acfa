# The volume "orders", which exists already on the array of the store "flex".
apiVersion: v1
kind: PersistentVolume
metadata:
  name: orders
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 64Gi
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.hawser.io
    volumeHandle: v1:flex:orders
    fsType: xfs
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orders
  namespace: default
spec:
  storageClassName: ""
  volumeName: orders
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 64Gi
