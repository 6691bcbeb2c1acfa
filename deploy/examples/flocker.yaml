# Datasets in a Flocker cluster, in a store such as:
#
#   herd: {backend: flocker, endpoint: "https://control.example:4523", secretDir: /etc/hawser/secrets/herd}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: herd
provisioner: csi.hawser.io
parameters:
  store: herd
  profile: silver
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: herd-data
  namespace: default
spec:
  storageClassName: herd
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
