# The dataset named "wiki", which exists already in the store "herd". Its UUID would do as well.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: wiki
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 20Gi
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.hawser.io
    volumeHandle: v1:herd:wiki
    fsType: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: wiki
  namespace: default
spec:
  storageClassName: ""
  volumeName: wiki
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
