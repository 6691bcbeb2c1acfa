# Volumes in a Portworx cluster, in a store such as:
#
#   px: {backend: portworx, endpoint: "http://portworx-api.kube-system:9021"}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: px
provisioner: csi.hawser.io
allowVolumeExpansion: true
parameters:
  store: px
  repl: "2"
  io_priority: medium
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: px-data
  namespace: default
spec:
  storageClassName: px
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
# A claim for many nodes gets a sharedv4 volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: px-shared
  namespace: default
spec:
  storageClassName: px
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
# To apply it to the live volume, set the claim's spec.volumeAttributesClassName.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: px-critical
driverName: csi.hawser.io
parameters:
  repl: "3"
  io_priority: high
