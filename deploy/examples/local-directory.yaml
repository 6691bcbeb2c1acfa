# Directory volumes on the pod's own node, in a store such as:
#
#   disk: {backend: local, path: /var/lib/hawser/disk}
#
# Their size is enforced only if that path has project quotas.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: disk-directories
provisioner: local.csi.hawser.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  store: disk
  layout: directory
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cache
  namespace: default
spec:
  storageClassName: disk-directories
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
