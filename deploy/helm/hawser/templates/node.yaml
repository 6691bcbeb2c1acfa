{{- $plan := include "hawser.plan" . | fromYaml }}
{{- include "hawser.plan.component" (list $plan "node") }}
{{- $kubeletDir := clean .Values.kubeletDir }}
{{- $hostPaths := dict }}{{ range $plan }}{{ $_ := merge $hostPaths (deepCopy .hostPaths) }}{{ end }}
{{- /* The driver runs iscsiadm in the root of the host, or in that of the iscsid process. */}}
{{- $iscsiRoot := and (dig "network" "iscsiadm" false $plan) (ternary "/host" "iscsid" (eq .Values.node.iscsiadmRoot "host")) | default "" }}
{{- range $plan }}{{ $_ := set . "env" (dict "HAWSER_PROC" "/host-proc" "HAWSER_CGROUP" "/host-cgroup") }}{{ end }}
{{- range $plan }}{{ include "hawser.narrowSecrets" (list $ .) }}{{ end }}
{{- with $iscsiRoot }}{{ $_ := set $plan.network.env "HAWSER_ISCSI_ROOT" . }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hawser-node
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hawser.labels" . | nindent 4 }}
  annotations: {{- include "hawser.guarded" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "hawser.selector" "node" | nindent 6 }}
  updateStrategy: {{- toYaml .Values.node.updateStrategy | nindent 4 }}
  template:
    {{- include "hawser.pod" (list . "node" $plan) | nindent 4 }}
      automountServiceAccountToken: false
      # The kernel's NFS, iSCSI and Ceph clients stay in the network namespace that they were started in.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- if eq $iscsiRoot "iscsid" }}
      hostPID: true
      {{- end }}
      initContainers:
        # The kernel never ends a freeze. This container outlives the drivers, and thaws what they leave frozen.
        - name: watchdog
          restartPolicy: Always
          image: {{ include "hawser.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [hawser-watchdog{{ range $plan }}, {{ quote .stateDir }}{{ end }}]
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml (.Values.node.watchdogResources | default dict) | nindent 12 }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: cgroup, mountPath: /host-cgroup}
            # Without propagation it would keep the mounts that it started with, and so their devices.
            - {name: kubelet, mountPath: {{ quote $kubeletDir }}, mountPropagation: HostToContainer}
            {{- range $path, $options := $hostPaths }}
            - name: {{ include "hawser.volumeName" $path }}
              {{- if $options.mountPropagation }}{{ $_ := set $options "mountPropagation" "HostToContainer" }}{{ end }}
              {{- merge (dict "mountPath" $path) $options | toYaml | nindent 14 }}
            {{- end }}
      containers:
        {{- range $driver := $plan }}
        {{- $args := list "--mode=node" (print "--endpoint=unix://" .socketDir "/csi.sock") (print "--state-dir=" .stateDir) (print "--kubelet-dir=" $kubeletDir) }}
        - {{ include "hawser.server" (concat (list $ "node" .) $args) | indent 10 | trim }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: proc, mountPath: /host-proc, readOnly: true}
            - {name: cgroup, mountPath: /host-cgroup}
            - {name: udev-rules, mountPath: /run/udev/rules.d}
            - {name: kubelet, mountPath: {{ quote $kubeletDir }}, mountPropagation: Bidirectional}
            {{- if and .iscsiadm (eq $iscsiRoot "/host") }}
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            {{- end }}
            {{- if .nodeToken }}
            - {name: token, mountPath: {{ include "hawser.tokenDir" . }}, readOnly: true}
            {{- end }}
            {{- include "hawser.configMounts" . | nindent 12 }}
            {{- range $path, $options := .hostPaths }}
            - name: {{ include "hawser.volumeName" $path }}
              {{- merge (dict "mountPath" $path) $options | toYaml | nindent 14 }}
            {{- end }}
        {{- end }}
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
          hostPath: {path: {{ quote $kubeletDir }}, type: Directory}
        {{- if eq $iscsiRoot "/host" }}
        - name: host
          hostPath: {path: /, type: Directory}
        {{- end }}
        {{- if or ($plan.local).nodeToken ($plan.network).nodeToken }}
        # For Vault's Kubernetes login. The account has no permissions.
        - name: token
          projected: {sources: [{serviceAccountToken: {path: token}}]}
        {{- end }}
        {{- include "hawser.certificateVolume" ((.Values.peers).secretName | default "hawser-node-tls") | nindent 8 }}
        {{- range $plan }}
        {{- include "hawser.configVolumes" . | nindent 8 }}
        {{- end }}
        {{- range $path, $_ := $hostPaths }}
        - name: {{ include "hawser.volumeName" $path }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
