# The database of docs/tutorial.md: Postgres on a local volume that has a standby on another node.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: hawser-standby
provisioner: local.csi.hawser.io
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  store: local
  standbyEvery: 10s
  csi.storage.k8s.io/fstype: ext4
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  template:
    metadata:
      labels: {app: db}
    spec:
      securityContext: {runAsUser: 999, runAsGroup: 999, fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: db, key: password}
          readinessProbe:
            # While the image makes a new database, it listens only on a Unix socket.
            exec: {command: [pg_isready, --host=127.0.0.1]}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: data
        labels: {backup: nightly}
      spec:
        storageClassName: hawser-standby
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
