{{- $backups := not (empty (include "hawser.hasBackups" .)) }}
{{- if include "hawser.operator.apart" . }}
{{- include "hawser.operator" (list . "operator" false true) }}
{{- include "hawser.operator" (list . "operator-failover" true false) }}
{{- else }}
{{- include "hawser.operator" (list . "operator" true $backups) }}
{{- end }}

{{- /*
hawser.operator.apart takes the root, and gives nothing unless the schedules need a Deployment to themselves. A pod cannot
start on a node that lacks a backup target's directory, and Kubernetes has no optional hostPath.
*/}}
{{- define "hawser.operator.apart" }}
{{- range include "hawser.plan" . | fromYaml }}{{ if .backupPaths }}true{{ end }}{{ end }}
{{- end }}

{{- /*
hawser.operator is a Deployment. It takes the root, the component, whether it runs certificates and failover where
those are on, and whether it runs the schedules.
*/}}
{{- define "hawser.operator" }}
{{- $root := index . 0 }}{{ $component := index . 1 }}{{ $essentials := index . 2 }}{{ $backups := index . 3 }}
{{- $promotes := and $essentials (include "hawser.promotes" $root) }}
{{- $scheduler := $root.Values.backupScheduler | default dict }}
{{- $driver := dict "config" dict }}{{ $configs := list }}{{ $retaining := list }}{{ $verify := dict }}
{{- if $backups }}
  {{- range $each := include "hawser.plan" $root | fromYaml }}
    {{- range $target, $_ := .config.backups }}
      {{- /* Every driver that has backup targets has the same ones. */}}
      {{- $driver = $each }}
      {{- $_ := set $verify $target (dig $target "verify" dict $root.Values.backups | default dict) }}
      {{- if eq (dig $target "deletionPolicy" "Retain" $root.Values.backups) "Retain" }}
        {{- $retaining = append $retaining (printf "hawser-%s-%s" $each.role $target) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $configs = list (dict "config" $root.Values.backupSchedules) (dict "config" $driver.config.backups) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hawser-{{ $component }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "hawser.labels" $root | nindent 4 }}
spec:
  replicas: 2
  # `helm upgrade --wait` then waits for one new pod, which is all that may fit while one of two nodes is lost.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {{- include "hawser.selector" $component | nindent 6 }}
  template:
    {{- include "hawser.pod" (list $root $component $configs) | nindent 4 }}
      {{- /* The drivers write a directory target as root, and let no other user read it. */}}
      {{- if $driver.backupPaths }}
      securityContext: {runAsUser: 0, seLinuxOptions: {type: spc_t}}
      {{- else }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532}
      {{- end }}
      containers:
        - name: operator
          image: {{ include "hawser.image" $root | quote }}
          imagePullPolicy: {{ $root.Values.image.pullPolicy }}
          command: [hawser-operator]
          args:
            - --namespace={{ $root.Release.Namespace }}
            - --v={{ $root.Values.logLevel }}
            {{- if and $essentials (not ($root.Values.peers).secretName) }}
            - --certificates
            {{- end }}
            {{- if and $essentials ($root.Values.failover).enabled }}
            - --failover
            {{- with $root.Values.failover.after }}
            - --after={{ . }}
            {{- else }}
            - --probe-port={{ get $root.Values.node.ports (ternary "network" "local" (hasKey (include "hawser.plan" $root | fromYaml) "network")) }}
            {{- end }}
            {{- if $promotes }}
            - --max-standby-lag={{ include "hawser.maxStandbyLag" $root.Values }}
            {{- end }}
            {{- end }}
            {{- if $backups }}
            - --schedules=/etc/hawser/schedules/schedules.yaml
            - {{ print "--verify=" (toJson $verify) | quote }}
            {{- range $retaining }}
            - --retaining-class={{ . }}
            {{- end }}
            {{- end }}
          ports:
            - {name: operator, containerPort: 9827}
            {{- if $backups }}
            - {name: backups, containerPort: 9828}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: operator}
            timeoutSeconds: 10
            failureThreshold: 6
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml ((ternary $scheduler $root.Values.failover $backups).resources | default dict) | nindent 12 }}
          {{- $security := include "hawser.unprivileged" $root | fromYaml }}
          {{- /* The target's directory may belong to another user. */}}
          {{- if $driver.backupPaths }}{{ $_ := set $security.capabilities "add" (list "DAC_OVERRIDE") }}{{ end }}
          securityContext: {{- toYaml $security | nindent 12 }}
          {{- if $backups }}
          # A pod is ready once it has accepted its schedules and protected the backups that exist.
          # Until then a rollout keeps one pod of the old version.
          readinessProbe:
            httpGet: {path: /readyz, port: backups}
            periodSeconds: 2
            timeoutSeconds: 10
          {{- with merge (dict) ($root.Values.controller.env | default dict) ($root.Values.node.env | default dict) }}
          env:
            {{- range $name, $value := . }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          {{- end }}
          {{- end }}
          volumeMounts:
            - {name: metrics, mountPath: /etc/hawser/metrics, readOnly: true}
            {{- if $promotes }}
            - {name: certificate, mountPath: /etc/hawser/secrets/peers, readOnly: true}
            {{- end }}
            {{- if $backups }}
            - {name: schedules, mountPath: /etc/hawser/schedules, readOnly: true}
            - {name: config, mountPath: /etc/hawser/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $name, $target := $driver.config.backups }}
            - {name: target-{{ $name }}, mountPath: {{ quote $target.secretDir }}, readOnly: true}
            {{- end }}
            {{- /* A read-back notes its progress in the target, and any rot, so that the next backup sends that data again. */}}
            {{- range $path, $_ := $driver.backupPaths }}
            - {name: {{ include "hawser.volumeName" $path }}, mountPath: {{ quote $path }}, mountPropagation: HostToContainer}
            {{- end }}
            {{- with include "hawser.tokenMounts" $driver }}{{ trim . | nindent 12 }}{{ end }}
            {{- end }}
      volumes:
        # Without the token the metrics name no claim, and all else goes on.
        - name: metrics
          secret: {secretName: hawser-metrics, optional: true}
        {{- if $promotes }}
        # Only the controller's certificate can have standbys sealed. The operator may have yet to make it.
        - name: certificate
          secret: {secretName: {{ ($root.Values.peers).controllerSecretName | default "hawser-controller-tls" | quote }}, optional: true}
        {{- end }}
        {{- if $backups }}
        - name: schedules
          configMap: {name: hawser-backups}
        - name: config
          configMap: {name: hawser-{{ $driver.role }}}
        - {name: tmp, emptyDir: {}}
        # Without its Secret a target cannot be checked, so nothing is pruned there. All other work goes on.
        {{- range $name, $_ := $driver.config.backups }}
        - name: target-{{ $name }}
          secret: {secretName: {{ (get $root.Values.backups $name).secretName | quote }}, optional: true}
        {{- end }}
        {{- range $path, $_ := $driver.backupPaths }}
        - name: {{ include "hawser.volumeName" $path }}
          hostPath: {path: {{ quote $path }}, type: Directory}
        {{- end }}
        {{- with include "hawser.tokenVolumes" $driver }}{{ trim . | nindent 8 }}{{ end }}
        {{- end }}
{{- end }}
