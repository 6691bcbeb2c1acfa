# Image volumes on the pod's own node, in a store such as:
#
#   disk: {backend: local, path: /var/lib/hawser/disk}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: disk-images
provisioner: local.csi.hawser.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  store: disk
  layout: image
  csi.storage.k8s.io/fstype: xfs
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: database
  namespace: default
spec:
  storageClassName: disk-images
  accessModes: [ReadWriteOncePod]
  resources:
    requests:
      storage: 10Gi
