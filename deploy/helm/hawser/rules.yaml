# The API access of each job that the controller, a sidecar or hawser-operator does: in the whole cluster, in the release's
# namespace, among the nodes' heartbeats in kube-node-lease, and among the journals in hawser-promotions.
nodes: # the local controller asks whether a silent node is deleted, and on which nodes a standby's pod could run
  cluster:
    - {resources: [nodes], verbs: [get, list]}
    - {resources: [persistentvolumes, pods], verbs: [list]}
restoreFrom: # the controller records where each backup is from, and on each claim which backup it is to get
  cluster:
    - {resources: [namespaces], verbs: [get]}
    - {resources: [persistentvolumeclaims], verbs: [list, patch]}
    - {resources: [persistentvolumes], verbs: [list]}
    - {resources: [events], verbs: [create]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshots], verbs: [get]}
  namespace:
    - {resources: [configmaps], names: [hawser-namespaces], verbs: [get, patch]}
provisioner:
  cluster:
    - {resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
    - {resources: [persistentvolumeclaims], verbs: [get, list, watch, update]}
    - &events {resources: [events], verbs: [create, patch]}
    - {group: storage.k8s.io, resources: [storageclasses], verbs: [get, list, watch]}
    # The provisioner protects the source of a restore with a finalizer.
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshots], verbs: [get, list, watch, update]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents], verbs: [get]}
capacity:
  cluster: # for topology
    - {resources: [nodes], verbs: [get, list, watch]}
    - {group: storage.k8s.io, resources: [csinodes], verbs: [get, list, watch]}
  namespace:
    - {group: storage.k8s.io, resources: [csistoragecapacities], verbs: [get, list, watch, create, update, delete]}
    - {resources: [pods], verbs: [get]} # to find the StatefulSet that owns those
attacher:
  cluster:
    - {resources: [persistentvolumes], verbs: [get, list, watch, patch]}
    - {group: storage.k8s.io, resources: [csinodes], verbs: [get, list, watch]}
    - {group: storage.k8s.io, resources: [volumeattachments], verbs: [get, list, watch, patch]}
    - {group: storage.k8s.io, resources: [volumeattachments/status], verbs: [patch]}
    # The driver reads a volume's class as it attaches the volume.
    - {group: storage.k8s.io, resources: [volumeattributesclasses], verbs: [get]}
resizer:
  cluster:
    - {resources: [persistentvolumes], verbs: [get, list, watch, patch]}
    - {resources: [persistentvolumeclaims], verbs: [get, list, watch]}
    - {resources: [persistentvolumeclaims/status], verbs: [patch]}
    - *events
snapshotter:
  cluster:
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotclasses], verbs: [get, list, watch]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents/status], verbs: [update, patch]}
    - *events
groupSnapshots:
  cluster:
    - {group: groupsnapshot.storage.k8s.io, resources: [volumegroupsnapshotclasses], verbs: [get, list, watch]}
    - {group: groupsnapshot.storage.k8s.io, resources: [volumegroupsnapshotcontents], verbs: [get, list, watch, update, patch]}
    - {group: groupsnapshot.storage.k8s.io, resources: [volumegroupsnapshotcontents/status], verbs: [update, patch]}
snapshotMetadata:
  cluster:
    - {group: authentication.k8s.io, resources: [tokenreviews], verbs: [create]}
    - {group: authorization.k8s.io, resources: [subjectaccessreviews], verbs: [create]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshots, volumesnapshotcontents, volumesnapshotclasses], verbs: [get, list]}
volumeAttributesClasses:
  cluster:
    - {group: storage.k8s.io, resources: [volumeattributesclasses], verbs: [get, list, watch]}
healthMonitor:
  cluster:
    - {resources: [persistentvolumes, persistentvolumeclaims, nodes, pods, events], verbs: [get, list, watch]}
    - *events
# templates/confinement.yaml narrows these two jobs' rights over pods and Secrets.
strandedControllers:
  cluster:
    - {resources: [nodes], verbs: [get, list]}
    - *events
  namespace:
    - {resources: [pods], verbs: [get, list, watch, delete]}
  heartbeats:
    - {group: coordination.k8s.io, resources: [leases], verbs: [get]}
claimMetrics:
  cluster:
    - {resources: [nodes, persistentvolumes], verbs: [list, watch]}
certificates:
  namespace:
    - {resources: [secrets], verbs: [create]} # which RBAC cannot limit by name
    - {resources: [secrets], names: [hawser-authority, hawser-node-tls, hawser-controller-tls], verbs: [get, list, watch, update]}
    - {resources: [serviceaccounts], names: [hawser-operator], verbs: [get]} # the Secrets' owner
    - {resources: [pods], verbs: [patch]} # a changed annotation has kubelet refresh the pod's Secrets at once
failover:
  cluster:
    - {resources: [nodes], verbs: [get, list, watch, patch]}
    - {resources: [nodes/status], verbs: [patch]}
    - {resources: [pods], verbs: [list, delete]}
    - {resources: [pods/status], verbs: [patch]}
    - {resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
    - {group: storage.k8s.io, resources: [volumeattachments], verbs: [get]}
    - *events
  heartbeats:
    - {group: coordination.k8s.io, resources: [leases], verbs: [list, watch]}
promotion: # beside failover's; templates/confinement.yaml narrows the rights over PersistentVolumes and StatefulSets
  cluster:
    - {resources: [persistentvolumeclaims], verbs: [list, create, update, delete]}
    - {resources: [persistentvolumes], verbs: [list, update]}
    - {resources: [pods], verbs: [get]}
    - {resources: [namespaces], verbs: [get, list]} # with the next three, to check that the pod can run on the new node
    - {resources: [resourcequotas], verbs: [list]}
    - {group: storage.k8s.io, resources: [csistoragecapacities], verbs: [list]}
    - {group: storage.k8s.io, resources: [storageclasses], verbs: [get]}
    - {group: apps, resources: [statefulsets], verbs: [get, list]}
    - {group: apps, resources: [deployments], verbs: [list]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshots], verbs: [get, list, create, delete]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents], verbs: [get, list, create, patch, delete]}
    - {resources: [events], verbs: [list]} # to log why a new volume is not made
  journals:
    - {resources: [secrets], verbs: [get, list, create, update, delete]}
wakeStatefulSets: # only where a policy can confine it; without it a promoted pod may start some seconds later
  cluster:
    - {group: apps, resources: [statefulsets], verbs: [patch]}
backups:
  cluster:
    - {resources: [namespaces], verbs: [list, watch]} # for the schedules that tenants choose
    - {resources: [nodes, persistentvolumeclaims], verbs: [list, watch]}
    - {resources: [persistentvolumes], verbs: [get]}
    - {resources: [pods], verbs: [list]} # to find the claims that are backed up as one instant
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotclasses], verbs: [list, watch]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshots], verbs: [get, list, watch, create, delete]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents], verbs: [get, list, watch, create, patch, delete]}
    - {group: snapshot.storage.k8s.io, resources: [volumesnapshotcontents/status], verbs: [patch]}
    - *events
secrets:
  cluster:
    - {resources: [secrets], verbs: [get]}
leaderElection:
  namespace:
    - {group: coordination.k8s.io, resources: [leases], verbs: [get, create, update]}
    - *events
