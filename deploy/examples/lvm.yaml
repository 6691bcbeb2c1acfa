# LVM thin volumes on the pod's node, in a store such as:
#
#   thin: {backend: local, volumeGroup: vg0, thinPool: pool}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: thin
provisioner: local.csi.hawser.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  store: thin
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: thin-data
  namespace: default
spec:
  storageClassName: thin
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
