# `make image` builds the image under this name. If you push it to a registry, name it here.
image:
  repository: hawser
  tag: "" # the chart's appVersion if empty
  digest: "" # sha256:…, to pin the image. To pin a sidecar, add the digest to its image name.
  pullPolicy: IfNotPresent # for the sidecars too
  pullSecrets: [] # names of Secrets

# Tells apart the nodes and volumes of clusters that share a store. Set it before the first volume and keep it.
cluster: ""

# An id that is recorded on each volume, so that kubectl hawser orphans ignores the volumes of other clusters.
# The default is the UID of the namespace kube-system, which helm template cannot look up.
installation: ""

checks:
  values: true # refuse a wrong class parameter or mount option, a missing Secret, and two stores in one place
  dropStores: [] # the stores and backup targets that an upgrade may drop though they are still in use; "static" stands for the driver of static volumes

# The stores, as in the driver's config file. A store may also have keys that only the chart reads:
#
#   secretName: ceph-admin    # a Secret in the release's namespace, mounted as the store's secretDir
#   nodeSecretName: ceph    # for iscsi, rbd and scaleio: a Secret that nodes get in place of that one
#   storageClass:
#     create: true
#     name: hawser-<store>
#     default: false          # make it the cluster's default class
#     fsType: ext4
#     reclaimPolicy: Delete
#     mountOptions: []
#     parameters: {}          # such as restoreFrom: offsite, which fills new claims from that target's backups
#     annotations: {}
#     allowedTopologies: []   # of a local store, by the key local.csi.hawser.io/node
#
# A store of block devices gets "trimEvery: 24h", which returns the space of deleted files to the store. 0 turns that off.
# A local store with a path gets "reserve: 20%", which keeps volumes from causing evictions, unless it sets reserve,
# or requireMount shows that it has a disk of its own.
#
# Your stores are added to the default store below. Write "local: null" to remove it.
stores:
  local:
    backend: local
    path: /var/lib/hawser/local

# The services that wrap the encryption keys of volumes whose class has the parameter keyService. The settings are
# those of the config file, with secretName in place of secretDir. Only the nodes get that Secret.
#
#   vault: {vault: {address: "https://vault.example:8200", key: hawser}, secretName: vault-token}
keyServices: {}

# Existing storage that PersistentVolumes describe in their volumeAttributes, with no store.
static:
  nfs: false
  iscsi: false
  localPaths: [] # the directories on the nodes that contain static local volumes

# kubelet's root directory: /var/lib/k0s/kubelet on k0s, /var/snap/microk8s/common/var/lib/kubelet on MicroK8s.
kubeletDir: /var/lib/kubelet

# Where each node keeps its records of what is mounted. Do not change it while volumes are in use.
stateDir: /var/lib/hawser

# Mount volumes with the pod's SELinux label, so that kubelet need not relabel every file.
seLinuxMount: false

logLevel: 2

# Needs the snapshot API: its CRDs and the snapshot-controller.
snapshots:
  enabled: auto # on if the cluster has that API, or if backups or another value needs it; or true, or false
  deletionPolicy: Delete # of the snapshot classes

# The channel over which the controller reaches the nodes, and nodes copy local volumes between them. It uses mutual TLS.
peers:
  listen: ":9826" # for local stores, on each node's address
  networkListen: ":9829" # for network stores
  addresses: [] # the nodes' addresses; if empty, the chart makes a headless Service
  # A class with the parameter standbyEvery keeps a copy of each volume on another node; see docs/tasks/standby.md.
  replaceStandbyAfter: "" # how long that copy may be away or failing before a third node gets one; 5m if empty
  # hawser-operator makes and renews the certificates, unless you name two Secrets with ca.crt, tls.crt and tls.key.
  secretName: "" # for the nodes, with the DNS name hawser-peer
  controllerSecretName: "" # for the controller, with the DNS name hawser-controller

# Where backups go. Needs the snapshot API. Each target gets the VolumeSnapshotClasses hawser-local-<target> and
# hawser-network-<target>. A target's Secret has passphrase, and for S3 AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# docs/tasks/backup-targets.md has its other keys.
#
#   offsite: {endpoint: "https://s3.example", bucket: hawser, prefix: prod, region: eu-1, secretName: offsite}
#   cloud:
#     endpoint: https://s3.example
#     bucket: hawser
#     secretName: cloud
#     readOnly: false          # true if this cluster only restores from the target
#     addressing: auto         # path for HOST/BUCKET, virtual for BUCKET.HOST
#     webIdentity:             # in place of S3 keys in the Secret
#       endpoint: https://sts.example
#       role: arn:aws:iam::123456789012:role/hawser
#       audience: sts.amazonaws.com
#   nas:
#     path: /mnt/nas/hawser    # one shared directory, which every node must have
#     secretName: nas
#     deletionPolicy: Retain   # with Delete, deleting a VolumeSnapshot or its namespace deletes the backup
#     verify:                  # hawser-operator reads each new backup's data back, and later all of it again
#       within: 720h           # no data goes unread for longer
#       bytesPerDay: 50Gi      # no limit by default; 0 reads no data back
backups: {}

# Which claims are backed up, when, and how many backups each claim keeps.
#
#   nightly:
#     target: offsite
#     cron: "0 3 * * *"
#     timeZone: UTC
#     selector: {matchLabels: {backup: nightly}}   # selects claims; {} selects all
#     offered: false                               # lets tenants choose it; the selector is then optional
#     namespaces: []                               # all if empty
#     keep: 7                                      # how many ready backups each claim keeps
#     giveUpAfter: 24h                             # after this, an unfinished backup is deleted and another is started
#     oneInstant: true                             # backs up the single-node claims of one pod as a set
backupSchedules: {}

# The Deployment hawser-operator always runs, and runs the schedules if there is a backup target. Its pods use the
# placement settings under controller.
backupScheduler:
  resources: # of hawser-operator, if there is a backup target
    requests: {cpu: 5m, memory: 64Mi}

# Moves pods off a lost node, where their network stores can fence that node or their local claims ask for the promotion
# of their standbys. Needs two nodes: hawser-operator and hawser-controller each run two replicas, on different nodes.
failover:
  enabled: false
  # A node is lost once it has not renewed its lease for 12 s and answers no connection. With `after`, it is lost only
  # when Kubernetes has shown it as unreachable for that long, which Kubernetes does after about 50 s of silence.
  # after: 5s
  # No older standby is promoted. Its age includes the time taken to notice the loss. Promotion needs snapshots,
  # and 0s turns it off, with the operator's rights over claims.
  maxStandbyLag: 2m
  resources: # of a hawser-operator pod that runs no backup schedules
    requests: {cpu: 5m, memory: 32Mi}

# Needs the snapshot API, the group snapshot CRDs, and CSIVolumeGroupSnapshot=true on the snapshot-controller.
groupSnapshots:
  enabled: false

# Needs the snapshot API and the SnapshotMetadataService CRD.
changedBlockTracking:
  enabled: false
  tlsSecretName: "" # a TLS Secret for hawser-snapshot-metadata.<namespace>.svc
  caCert: "" # the CA that signed that certificate, in PEM
  audience: hawser # of the tokens that backup tools present

# Lets a claim's VolumeAttributesClass change a live volume of a network store. Needs Kubernetes 1.34.
volumeAttributesClasses:
  enabled: false
  classes: {} # name: {parameter: value}

# Runs sidecars.healthMonitor, which reports unhealthy volumes as events. Health metrics need no switch.
volumeHealth:
  enabled: false

# podMonitor and alerts need the Prometheus Operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false # a ConfigMap with the label grafana_dashboard
  labels: {} # for your Prometheus and Grafana to select these objects by

node:
  ports: {local: 9820, network: 9821} # health and metrics, on the node's address
  hostPaths: [] # more host directories for network stores, mounted at the same path
  # Where iscsiadm is: "host", or "iscsid" for the container in which that runs, as on Talos.
  iscsiadmRoot: host
  env: {}
  priorityClassName: system-node-critical
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 1}}
  resources: # no memory limit, since fsck and mkfs run here and must not be killed
    requests: {cpu: 10m, memory: 48Mi}
  watchdogResources: # a memory limit must be at least 128Mi, since it runs lvm after a driver has died
    requests: {cpu: 1m, memory: 4Mi}

controller:
  replicas: 1 # at least 2 with failover
  podDisruptionBudget: true # with more than one replica, a drain takes one at a time
  ports: {local: 9822, network: 9823}
  # The namespaces in which the sidecars may read Secrets that classes and volumes name. "*" is all of them.
  secretNamespaces: ["*"]
  # A claim that keeps the controller's records of unfinished copies across restarts. It must not be on a network store,
  # and one on a local store ties the controller to that node.
  stateClaimName: ""
  env: {}
  priorityClassName: system-cluster-critical
  nodeSelector: {kubernetes.io/os: linux}
  # The chart also tolerates the control plane's taint, and prefers other nodes.
  tolerations: [{key: CriticalAddonsOnly, operator: Exists}]
  affinity: {}
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 10m, memory: 48Mi}

sidecars:
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
  attacher: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.2.0
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
  snapshotMetadata: registry.k8s.io/sig-storage/csi-snapshot-metadata:v1.1.0
  # Must speak the health calls of CSI 1.13 or later, which csi-external-health-monitor-controller v0.18.0 does not.
  healthMonitor: ""
  timeout: 2m # for each call to the driver
  # How often each node is asked for the room of each local class. Allow a second for every 100 such pairs.
  capacityPollInterval: 10s
  resources:
    requests: {cpu: 5m, memory: 24Mi}
