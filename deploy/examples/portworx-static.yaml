# The volume "catalog", which exists already in the store "px". Its id would do as well.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: catalog
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 20Gi
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.hawser.io
    volumeHandle: v1:px:catalog
    fsType: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: catalog
  namespace: default
spec:
  storageClassName: ""
  volumeName: catalog
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
