# A LUN that exists already, over two portals and with CHAP. It needs no store.
apiVersion: v1
kind: Secret
metadata:
  name: orders-chap
  namespace: default
type: kubernetes.io/iscsi-chap
stringData:
  node.session.auth.username: orders
  node.session.auth.password: replace-this-password
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: orders
spec:
  storageClassName: ""
  accessModes: [ReadWriteOnce]
  capacity:
    storage: 100Gi
  persistentVolumeReclaimPolicy: Retain
  csi:
    driver: csi.hawser.io
    volumeHandle: orders
    fsType: ext4
    volumeAttributes:
      backend: iscsi
      targetPortal: 192.0.2.1
      portals: "[2001:db8::1]:3260"
      iqn: iqn.2003-01.com.example:orders
      lun: "1"
      chapAuthSession: "true"
    nodeStageSecretRef:
      name: orders-chap
      namespace: default
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orders
  namespace: default
spec:
  storageClassName: ""
  volumeName: orders
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
