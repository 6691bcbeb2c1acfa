# Volumes made by targetd, in a store such as:
#
#   san: {backend: iscsi, portals: [192.0.2.1], iqn: "iqn.2003-01.com.example:san",
#         targetd: {url: "https://san.example:18700", pool: vg0/thin}, secretDir: /etc/hawser/secrets/san}
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: san
provisioner: csi.hawser.io
allowVolumeExpansion: true
parameters:
  store: san
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: san-data
  namespace: default
spec:
  storageClassName: san
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
