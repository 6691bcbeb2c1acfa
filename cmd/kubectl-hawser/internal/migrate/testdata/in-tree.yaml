# One class and one volume of each in-tree kind, among objects of other kinds.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: ceph
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: kubernetes.io/rbd
allowVolumeExpansion: true
parameters:
  monitors: 192.0.2.2:6789, 192.0.2.1:6789
  adminSecretName: ceph-admin
  adminSecretNamespace: kube-system
  pool: kube
  userId: kube
  userSecretName: ceph-user
  imageFormat: "2"
  imageFeatures: layering
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: flex
provisioner: kubernetes.io/scaleio
parameters:
  gateway: https://gw.example/api
  system: s1
  protectionDomain: pd1
  storagePool: sp1
  secretRef: flex-login
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: px
provisioner: kubernetes.io/portworx-volume
reclaimPolicy: Retain
parameters:
  repl: "2"
  fs: xfs
  team: billing
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: herd
provisioner: kubernetes.io/flocker
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: disks
provisioner: kubernetes.io/no-provisioner
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: v1
kind: List
items:
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    name: db
    uid: 0c7e1b5e-5f0b-4a57-9d55-6d1f0c1d2a01
    resourceVersion: "4711"
    creationTimestamp: "2021-03-04T05:06:07Z"
    labels:
      tier: gold
    annotations:
      pv.kubernetes.io/bound-by-controller: "yes"
      pv.kubernetes.io/provisioned-by: kubernetes.io/rbd
    finalizers:
    - kubernetes.io/pv-protection
    - kubernetes.io/pv-controller
    - backup.example/hold
  spec:
    capacity:
      storage: 10Gi
    accessModes:
    - ReadWriteOnce
    persistentVolumeReclaimPolicy: Delete
    storageClassName: ceph
    volumeMode: Filesystem
    mountOptions:
    - noatime
    claimRef:
      apiVersion: v1
      kind: PersistentVolumeClaim
      namespace: shop
      name: db
      uid: 7d1d6f0e-2f0c-4d0b-8a53-1f7f3b9c4e02
    rbd:
      monitors:
      - 192.0.2.1
      - 192.0.2.2:6789
      pool: kube
      image: kubernetes-dynamic-pvc-5b1e
      user: kube
      keyring: /etc/ceph/keyring
      secretRef:
        name: ceph-user
  status:
    phase: Bound
- apiVersion: v1
  kind: PersistentVolume
  metadata:
    name: bare-rbd
  spec:
    capacity: {storage: 1Gi}
    accessModes: [ReadWriteMany]
    volumeMode: Block
    rbd:
      monitors: ["2001:db8::1"]
      image: raw
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: lun
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadOnlyMany]
  iscsi:
    targetPortal: 192.0.2.1
    portals: ["[2001:db8::1]", "san.example:3261"]
    iqn: iqn.2003-01.example:san
    lun: 3
    readOnly: true
    chapAuthSession: true
    secretRef: {name: chap, namespace: storage}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: share
spec:
  capacity: {storage: 1Ti}
  accessModes: [ReadWriteMany]
  mountOptions: [nfsvers=4.1, hard]
  nfs:
    server: nas.example
    path: /export/media
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: ssd
spec:
  capacity: {storage: 100Gi}
  accessModes: [ReadWriteOnce]
  storageClassName: disks
  local:
    path: /mnt/disks/ssd1
  nodeAffinity:
    required:
      nodeSelectorTerms:
      - matchExpressions:
        - {key: kubernetes.io/hostname, operator: In, values: [node1]}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: flex
  annotations:
    pv.kubernetes.io/provisioned-by: kubernetes.io/scaleio
spec:
  capacity: {storage: 8Gi}
  accessModes: [ReadWriteOnce]
  persistentVolumeReclaimPolicy: Delete
  storageClassName: flex
  scaleIO:
    gateway: https://gw.example
    system: s1
    protectionDomain: pd1
    storagePool: sp1
    volumeName: k8svol-0a1b2c3d4e5
    secretRef: {name: flex-login, namespace: shop}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: px
  annotations:
    pv.kubernetes.io/migrated-to: pxd.portworx.com
    pv.kubernetes.io/provisioned-by: kubernetes.io/portworx-volume
spec:
  capacity: {storage: 2Gi}
  accessModes: [ReadWriteMany]
  portworxVolume:
    volumeID: "1092837465019283746"
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: herd
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  flocker:
    datasetUUID: 3f2c9a1e-7b4d-4c8e-9f10-2a3b4c5d6e7f
---
apiVersion: v1
kind: Secret
metadata:
  name: chap
stringData:
  node.session.auth.password: canary-password
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: shop
spec:
  template:
    spec:
      volumes:
      - name: assets
        nfs: {server: nas.example, path: /export/assets}
      - name: scratch
        emptyDir: {}
