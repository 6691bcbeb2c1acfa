# Rendered from deploy/helm/hawser by 'make manifests'. Do not edit.
---
# Source: hawser/templates/monitoring.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hawser-metrics
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
---
# Source: hawser/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hawser-controller
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
---
# Source: hawser/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hawser-node
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
---
# Source: hawser/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hawser-operator
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
---
# Source: hawser/templates/monitoring.yaml
apiVersion: v1
kind: Secret
metadata:
  name: hawser-metrics
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations: {kubernetes.io/service-account.name: hawser-metrics}
type: kubernetes.io/service-account-token

---
# Source: hawser/templates/drivers.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: hawser-local
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    csi.hawser.io/serves: "local.csi.hawser.io,local.csi.hawser.io/local"
    csi.hawser.io/may-drop: ""
    argocd.argoproj.io/sync-options: PruneLast=true
    csi.hawser.io/driver: local.csi.hawser.io
    csi.hawser.io/static: "{\"iscsi\":false,\"localPaths\":[],\"nfs\":false}"
data:
  config.yaml: |
    peers:
      addresses:
      - hawser-peers.kube-system.svc:9826
      listen: :9826
      secretDir: /etc/hawser/peers
    stores:
      local:
        backend: local
        path: /var/lib/hawser/local
        reserve: 20%
        trimEvery: 24h
  classes.json: |
    [{"mountOptions":null,"name":"hawser-local","parameters":{"store":"local"}}]

---
# Source: hawser/templates/classes.yaml
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: "hawser-local"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
provisioner: local.csi.hawser.io
parameters:
  store: local
reclaimPolicy: Delete
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer

---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hawser-controller
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    csi.hawser.io/serves: "local.csi.hawser.io,local.csi.hawser.io/local"
    csi.hawser.io/may-drop: ""
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: ["storage.k8s.io"]
    resources: [csinodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [persistentvolumes, pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: ["storage.k8s.io"]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshots]
    verbs: [get, list, watch, update]
  - apiGroups: ["snapshot.storage.k8s.io"]
    resources: [volumesnapshotcontents]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: hawser-operator
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    csi.hawser.io/serves: "local.csi.hawser.io,local.csi.hawser.io/local"
    csi.hawser.io/may-drop: ""
rules:
  - apiGroups: [""]
    resources: [nodes, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hawser-controller
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hawser-controller}
subjects:
  - {kind: ServiceAccount, name: hawser-controller, namespace: "kube-system"}
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: hawser-operator
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: hawser-operator}
subjects:
  - {kind: ServiceAccount, name: hawser-operator, namespace: "kube-system"}
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hawser-controller
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups: ["storage.k8s.io"]
    resources: [csistoragecapacities]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - apiGroups: ["coordination.k8s.io"]
    resources: [leases]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hawser-heartbeats
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups: ["coordination.k8s.io"]
    resources: [leases]
    verbs: [get]
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: hawser-operator
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [hawser-authority, hawser-node-tls, hawser-controller-tls]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [hawser-operator]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hawser-controller
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hawser-controller}
subjects:
  - {kind: ServiceAccount, name: hawser-controller, namespace: "kube-system"}
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hawser-heartbeats
  namespace: "kube-node-lease"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hawser-heartbeats}
subjects:
  - {kind: ServiceAccount, name: hawser-operator, namespace: "kube-system"}
---
# Source: hawser/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: hawser-operator
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hawser-operator}
subjects:
  - {kind: ServiceAccount, name: hawser-operator, namespace: "kube-system"}

---
# Source: hawser/templates/peers.yaml
apiVersion: v1
kind: Service
metadata:
  name: hawser-peers
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  # The controller judges for itself whether a node answers, and one driver of a pod may work while the other restarts.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/component: node
  ports:
    - {name: local, port: 9826}

---
# Source: hawser/templates/node.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hawser-node
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    csi.hawser.io/serves: "local.csi.hawser.io,local.csi.hawser.io/local"
    csi.hawser.io/may-drop: ""
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hawser
      app.kubernetes.io/component: node
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
    type: RollingUpdate
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hawser
        app.kubernetes.io/instance: "hawser"
        app.kubernetes.io/version: "0.3.0"
        app.kubernetes.io/component: node
      annotations:
        checksum/config: "48b248a56e2980f5683327fd603e682a05ebadae06753d62bb4aa74bae1f27b3"
    spec:
      serviceAccountName: hawser-node
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - operator: Exists
      automountServiceAccountToken: false
      # The kernel's NFS, iSCSI and Ceph clients stay in the network namespace that they were started in.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        # The kernel never ends a freeze. This container outlives the drivers, and thaws what they leave frozen.
        - name: watchdog
          restartPolicy: Always
          image: "hawser:0.3.0"
          imagePullPolicy: IfNotPresent
          command: [hawser-watchdog, "/var/lib/hawser/local.csi.hawser.io"]
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 1m
              memory: 4Mi
          securityContext: {privileged: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: cgroup, mountPath: /host-cgroup}
            # Without propagation it would keep the mounts that it started with, and so their devices.
            - {name: kubelet, mountPath: "/var/lib/kubelet", mountPropagation: HostToContainer}
            - name: at-var-lib-hawser-local-998910
              mountPath: /var/lib/hawser/local
              mountPropagation: HostToContainer
            - name: at-var-lib-hawser-local-csi-hawser-io-5cf24f
              mountPath: /var/lib/hawser/local.csi.hawser.io
              mountPropagation: HostToContainer
      containers:
        - name: local
          image: "hawser:0.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --driver-name=local.csi.hawser.io
            - --node-id=$(NODE_NAME)
            - --config=/etc/hawser/config/config.yaml
            - --classes=/etc/hawser/config/classes.json
            - --http-endpoint=[$(POD_IP)]:9820
            - --v=2
            - --mode=node
            - --endpoint=unix:///var/lib/kubelet/plugins/local.csi.hawser.io/csi.sock
            - --state-dir=/var/lib/hawser/local.csi.hawser.io
            - --kubelet-dir=/var/lib/kubelet
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: "HAWSER_CGROUP"
              value: "/host-cgroup"
            - name: "HAWSER_PROC"
              value: "/host-proc"
          ports:
            - name: local
              containerPort: 9820
            - {name: local-peers, containerPort: 9826}
          startupProbe:
            httpGet: {path: /healthz, port: local}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: local}
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext: {privileged: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: proc, mountPath: /host-proc, readOnly: true}
            - {name: cgroup, mountPath: /host-cgroup}
            - {name: udev-rules, mountPath: /run/udev/rules.d}
            - {name: kubelet, mountPath: "/var/lib/kubelet", mountPropagation: Bidirectional}
            - {name: local-config, mountPath: /etc/hawser/config, readOnly: true}
            - {name: certificate, mountPath: /etc/hawser/peers, readOnly: true}
            - name: at-var-lib-hawser-local-998910
              mountPath: /var/lib/hawser/local
              mountPropagation: HostToContainer
            - name: at-var-lib-hawser-local-csi-hawser-io-5cf24f
              mountPath: /var/lib/hawser/local.csi.hawser.io
              mountPropagation: Bidirectional
      volumes:
        - name: dev
          hostPath: {path: /dev, type: Directory}
        # To name the process that keeps a volume from being unmounted.
        - name: proc
          hostPath: {path: /proc, type: Directory}
        # To limit a pod's I/O, and to pause it for the copy of a directory.
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        # To keep the host from activating LVM or RAID that it finds inside a volume.
        - name: udev-rules
          hostPath: {path: /run/udev/rules.d, type: DirectoryOrCreate}
        # If kubeletDir is wrong, the pod does not start and its events name the directory.
        - name: kubelet
          hostPath: {path: "/var/lib/kubelet", type: Directory}
        - name: certificate
          secret: {secretName: "hawser-node-tls", optional: true, defaultMode: 256}
        - name: local-config
          configMap: {name: hawser-local}
        - name: at-var-lib-hawser-local-998910
          hostPath: {path: "/var/lib/hawser/local", type: DirectoryOrCreate}
        - name: at-var-lib-hawser-local-csi-hawser-io-5cf24f
          hostPath: {path: "/var/lib/hawser/local.csi.hawser.io", type: DirectoryOrCreate}

---
# Source: hawser/templates/operator.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hawser-operator
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
spec:
  replicas: 2
  # `helm upgrade --wait` then waits for one new pod, which is all that may fit while one of two nodes is lost.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels:
      app.kubernetes.io/name: hawser
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hawser
        app.kubernetes.io/instance: "hawser"
        app.kubernetes.io/version: "0.3.0"
        app.kubernetes.io/component: operator
      annotations:
        checksum/config: "4f53cda18c2baa0c0354bb5f9a3ecbe5ed12ab4d8e11ba873c2f11161202b945"
    spec:
      serviceAccountName: hawser-operator
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - effect: NoExecute
        key: node.kubernetes.io/not-ready
        operator: Exists
        tolerationSeconds: 5
      - effect: NoExecute
        key: node.kubernetes.io/unreachable
        operator: Exists
        tolerationSeconds: 5
      - key: CriticalAddonsOnly
        operator: Exists
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: DoesNotExist
            weight: 100
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: operator
                  app.kubernetes.io/name: hawser
              topologyKey: kubernetes.io/hostname
            weight: 100
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: operator
            app.kubernetes.io/name: hawser
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      containers:
        - name: operator
          image: "hawser:0.3.0"
          imagePullPolicy: IfNotPresent
          command: [hawser-operator]
          args:
            - --namespace=kube-system
            - --v=2
            - --certificates
          ports:
            - {name: operator, containerPort: 9827}
          livenessProbe:
            httpGet: {path: /healthz, port: operator}
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 5m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: metrics, mountPath: /etc/hawser/metrics, readOnly: true}
      volumes:
        # Without the token the metrics name no claim, and all else goes on.
        - name: metrics
          secret: {secretName: hawser-metrics, optional: true}

---
# Source: hawser/templates/controller.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hawser-controller
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    csi.hawser.io/serves: "local.csi.hawser.io,local.csi.hawser.io/local"
    csi.hawser.io/may-drop: ""
spec:
  replicas: 1
  serviceName: hawser-controller
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: hawser
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hawser
        app.kubernetes.io/instance: "hawser"
        app.kubernetes.io/version: "0.3.0"
        app.kubernetes.io/component: controller
      annotations:
        checksum/config: "48b248a56e2980f5683327fd603e682a05ebadae06753d62bb4aa74bae1f27b3"
    spec:
      serviceAccountName: hawser-controller
      priorityClassName: system-cluster-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
      - key: CriticalAddonsOnly
        operator: Exists
      - effect: NoSchedule
        key: node-role.kubernetes.io/control-plane
        operator: Exists
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: DoesNotExist
            weight: 100
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/component: controller
                  app.kubernetes.io/name: hawser
              topologyKey: kubernetes.io/hostname
            weight: 100
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: controller
            app.kubernetes.io/name: hawser
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: local
          image: "hawser:0.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - --driver-name=local.csi.hawser.io
            - --node-id=$(NODE_NAME)
            - --config=/etc/hawser/config/config.yaml
            - --classes=/etc/hawser/config/classes.json
            - --http-endpoint=[$(POD_IP)]:9822
            - --v=2
            - --mode=controller
            - --endpoint=unix:///csi/csi.sock
            - --state-dir=/state
            - --service-account-dir=/var/run/secrets/kubernetes.io/serviceaccount
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - name: local
              containerPort: 9822
          startupProbe:
            httpGet: {path: /healthz, port: local}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: local}
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 48Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: local-socket, mountPath: /csi}
            - {name: local-tmp, mountPath: /tmp}
            - {name: local-state, mountPath: /state}
            - {name: local-config, mountPath: /etc/hawser/config, readOnly: true}
            - {name: certificate, mountPath: /etc/hawser/peers, readOnly: true}
        - name: local-provisioner
          image: "registry.k8s.io/sig-storage/csi-provisioner:v6.3.0"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --timeout=2m
            - --v=2
            - --leader-election
            - --kube-api-qps=50
            - --kube-api-burst=100
            - --extra-create-metadata
            - --retry-interval-max=10s
            - --strict-topology
            - --immediate-topology=false
            - --enable-capacity
            - --capacity-ownerref-level=1
            - --capacity-poll-interval=10s
            - --capacity-threads=32
            - --kube-api-capacity-qps=100
            - --kube-api-capacity-burst=200
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: local-socket, mountPath: /csi}
        - name: local-resizer
          image: "registry.k8s.io/sig-storage/csi-resizer:v2.2.0"
          imagePullPolicy: IfNotPresent
          args:
            - --csi-address=/csi/csi.sock
            - --timeout=2m
            - --v=2
            - --leader-election
            - --kube-api-qps=50
            - --kube-api-burst=100
            - --retry-interval-max=10s
            - --handle-volume-inuse-error=false
            - --feature-gates=VolumeAttributesClass=false
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 5m
              memory: 24Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: local-socket, mountPath: /csi}
      volumes:
        - name: certificate
          secret: {secretName: "hawser-controller-tls", optional: true, defaultMode: 256}
        - name: local-socket
          emptyDir: {}
        - name: local-tmp
          emptyDir: {medium: Memory}
        - name: local-state
          emptyDir: {}
        - name: local-config
          configMap: {name: hawser-local}

---
# Source: hawser/templates/drivers.yaml
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: local.csi.hawser.io
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
    csi.hawser.io/namespace: "kube-system"
spec:
  attachRequired: false
  storageCapacity: true
  fsGroupPolicy: File
  podInfoOnMount: true
  seLinuxMount: false
  volumeLifecycleModes: [Persistent]
---
# Source: hawser/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hawser-operator-pods
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  failurePolicy: Fail
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:hawser-operator'
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: "kube-system"}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE, DELETE]
  variables:
    - name: component
      expression: >-
        oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'hawser' ?
        oldObject.metadata.labels[?'app.kubernetes.io/component'].orValue('') : ''
    - name: before
      expression: oldObject.metadata.?annotations.orValue({})
    - name: after
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: request.operation != 'DELETE' || variables.component == 'controller'
      message: without failover, hawser-operator may delete only the pods of hawser-controller
    - expression: >-
        request.operation != 'UPDATE' ||
        variables.component in ['node', 'controller'] &&
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        variables.before.all(key, key in variables.after) &&
        variables.after.all(key, key == 'csi.hawser.io/certificates' ||
        key in variables.before && variables.before[key] == variables.after[key])
      message: hawser-operator may change only the annotation csi.hawser.io/certificates, and only of Hawser's pods
---
# Source: hawser/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hawser-operator-secrets
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  failurePolicy: Fail
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:hawser-operator'
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: "kube-system"}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        operations: [CREATE, UPDATE]
  validations:
    # Kubernetes would fill a Secret of the type service-account-token with a token.
    - expression: >-
        object.metadata.name in ['hawser-authority', 'hawser-node-tls', 'hawser-controller-tls'] &&
        (request.operation == 'UPDATE' || object.type == 'csi.hawser.io/certificates')
      message: hawser-operator may write only its three Secrets of certificates
---
# Source: hawser/templates/guard.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hawser-volumes-in-use
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  # A missing CRD must not block a repair of the driver.
  failurePolicy: Ignore
  paramKind: {apiVersion: v1, kind: PersistentVolume}
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: "kube-system"}}
    objectSelector: {matchLabels: {app.kubernetes.io/name: hawser}}
    resourceRules:
      - apiGroups: ["", apps, rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [configmaps, daemonsets, statefulsets, clusterroles]
        operations: [UPDATE]
  # This condition filters out most updates, at a third of the cost for each object.
  matchConditions:
    - name: changes
      expression: >-
        object.metadata.?annotations[?'csi.hawser.io/serves'].orValue('') !=
        oldObject.metadata.?annotations[?'csi.hawser.io/serves'].orValue('')
  variables:
    - name: driver
      expression: params.?spec.?csi.?driver.orValue('')
    - name: id
      expression: params.?spec.?csi.?volumeHandle.orValue('')
    # A static volume names no store, and needs only its driver.
    - name: isStatic
      expression: "!variables.id.matches('^[vsb]1:[a-z0-9-]+:')"
    - name: place
      expression: "variables.isStatic ? 'static' : variables.id.split(':')[1]"
    - name: isTarget
      expression: variables.id.startsWith('b1:')
    - name: needed
      expression: >-
        variables.isStatic ? variables.driver : (variables.isTarget ? 'target' : variables.driver) + '/' + variables.place
    - name: before
      expression: oldObject.metadata.?annotations[?'csi.hawser.io/serves'].orValue('')
    - name: after
      expression: object.metadata.?annotations[?'csi.hawser.io/serves'].orValue(variables.before)
  validations:
    - expression: >-
        !(variables.driver in ['csi.hawser.io', 'local.csi.hawser.io']) ||
        !(variables.needed in variables.before.split(',')) || variables.needed in variables.after.split(',') ||
        variables.place in object.metadata.?annotations[?'csi.hawser.io/may-drop'].orValue('').split(',')
      messageExpression: >-
        'these values lack the ' +
        (variables.isStatic ? 'driver ' + variables.driver : (variables.isTarget ? 'target ' : 'store ') + variables.place) +
        ', which the PersistentVolume ' + params.metadata.name +
        ' still needs. Put it back, or insist by naming ' + variables.place + ' in checks.dropStores'
---
# Source: hawser/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hawser-operator-pods
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  policyName: hawser-operator-pods
  validationActions: [Deny]
---
# Source: hawser/templates/confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hawser-operator-secrets
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  policyName: hawser-operator-secrets
  validationActions: [Deny]

---
# Source: hawser/templates/guard.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hawser-volumes-in-use
  labels:
    app.kubernetes.io/name: hawser
    app.kubernetes.io/instance: "hawser"
    app.kubernetes.io/version: "0.3.0"
  annotations:
    argocd.argoproj.io/sync-options: PruneLast=true
spec:
  policyName: hawser-volumes-in-use
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
