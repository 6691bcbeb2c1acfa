#!/bin/bash
# Adds the snapshot CRDs and the snapshot-controller to the cluster that is up.
. "$(dirname "$0")/lib.sh"
version=$(cd "$HERE/../tools" && go list -m -f '{{.Version}}' github.com/kubernetes-csi/external-snapshotter/v8)

kubectl apply -f "$WORK/snapshots" >/dev/null
retry 60 kubectl wait --for=condition=Established crd --all
kubectl apply -f - >/dev/null <<END
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: snapshot-controller-nodes}
rules: [{apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: snapshot-controller-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: snapshot-controller-nodes}
subjects: [{kind: ServiceAccount, name: snapshot-controller, namespace: kube-system}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: snapshot-controller, namespace: kube-system}
spec:
  selector: {matchLabels: {app: snapshot-controller}}
  template:
    metadata: {labels: {app: snapshot-controller}}
    spec:
      serviceAccountName: snapshot-controller
      nodeSelector: {emulated: "false"}
      tolerations: [{key: CriticalAddonsOnly, operator: Exists}]
      containers:
        - name: controller
          image: registry.k8s.io/sig-storage/snapshot-controller:$version
          args: [--enable-distributed-snapshotting, --feature-gates=CSIVolumeGroupSnapshot=true]
END
