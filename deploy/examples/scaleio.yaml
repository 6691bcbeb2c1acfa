# Volumes on a PowerFlex array, in a store such as:
#
#   flex: {backend: scaleio, gateway: "https://gw.example", system: s1, protectionDomain: pd1, storagePool: sp1, secretDir: /etc/hawser/secrets/flex}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: flex
provisioner: csi.hawser.io
allowVolumeExpansion: true
parameters:
  store: flex
  storageMode: ThinProvisioned
  iopsLimit: "5000"
  csi.storage.k8s.io/fstype: xfs
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: flex-data
  namespace: default
spec:
  storageClassName: flex
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 16Gi
---
# To apply it to the live volume, set the claim's spec.volumeAttributesClassName.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: flex-fast
driverName: csi.hawser.io
parameters:
  iopsLimit: "20000"
  bandwidthLimitInKbps: "512000"
