# Shared directories named after their claims, in a store such as:
#
#   shares: {backend: nfs, server: nas.example, path: /export/k8s}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: shares
provisioner: csi.hawser.io
allowVolumeExpansion: true
mountOptions: [nfsvers=4.1]
parameters:
  store: shares
  subDir: ${pvc.namespace}/${pvc.name}
  onDelete: archive
  mountPermissions: "0777"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: uploads
  namespace: default
spec:
  storageClassName: shares
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
