# The image "ledger", which exists already in the pool of the store "ceph". The Secret is not needed if the store has a secretDir.
apiVersion: v1
kind: Secret
metadata:
  name: ceph-key
  namespace: default
type: kubernetes.io/rbd
stringData:
  key: replace-with-the-output-of-ceph-auth-get-key
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: ledger
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 100Gi
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.hawser.io
    volumeHandle: v1:ceph:ledger
    fsType: ext4
    controllerPublishSecretRef:
      name: ceph-key
      namespace: default
    nodeStageSecretRef:
      name: ceph-key
      namespace: default
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ledger
  namespace: default
spec:
  storageClassName: ""
  volumeName: ledger
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
