# Volumes in a Ceph pool, in a store such as:
#
#   ceph: {backend: rbd, monitors: [192.0.2.1], pool: kubernetes, user: hawser, secretDir: /etc/hawser/secrets/ceph}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: ceph
provisioner: csi.hawser.io
allowVolumeExpansion: true
parameters:
  store: ceph
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ceph-data
  namespace: default
spec:
  storageClassName: ceph
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
# Several nodes can write to a volume only as a raw block device.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ceph-shared-disk
  namespace: default
spec:
  storageClassName: ceph
  volumeMode: Block
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
