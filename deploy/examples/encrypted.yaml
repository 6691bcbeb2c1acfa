# An encrypted volume in the default store. Each claim has its own passphrase, in a Secret beside it.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: encrypted
provisioner: local.csi.hawser.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  store: local
  encrypted: "true"
  csi.storage.k8s.io/fstype: ext4
  csi.storage.k8s.io/node-stage-secret-name: ${pvc.name}-passphrase
  csi.storage.k8s.io/node-stage-secret-namespace: ${pvc.namespace}
---
apiVersion: v1
kind: Secret
metadata:
  name: payroll-passphrase
  namespace: default
stringData:
  passphrase: replace-this-with-a-long-random-text
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: payroll
  namespace: default
spec:
  storageClassName: encrypted
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
