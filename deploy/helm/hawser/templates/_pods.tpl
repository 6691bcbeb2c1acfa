{{- define "hawser.labels" -}}
app.kubernetes.io/name: hawser
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "hawser.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "hawser.tokenDir" }}/var/run/secrets/kubernetes.io/serviceaccount{{ end }}

{{/* hawser.selector takes a component: "node", "controller", "operator" or "operator-failover". */}}
{{- define "hawser.selector" -}}
app.kubernetes.io/name: hawser
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* hawser.pod is the part of a pod template that all components share. It takes the root, the component and the plan. */}}
{{- define "hawser.pod" -}}
{{- $root := index . 0 }}{{ $component := index . 1 }}{{ $plan := index . 2 }}
{{- $values := ternary $root.Values.node $root.Values.controller (eq $component "node") | deepCopy }}
{{- include "hawser.placement" (list $root $component $values) }}
{{- $configs := list }}{{ range $plan }}{{ $configs = append $configs .config }}{{ end -}}
metadata:
  labels:
    {{- include "hawser.labels" $root | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
    {{- with omit ($values.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/component" "app.kubernetes.io/instance" "app.kubernetes.io/version" }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  annotations:
    checksum/config: {{ toJson $configs | sha256sum | quote }}
    {{- with $values.podAnnotations }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  serviceAccountName: hawser-{{ trimSuffix "-failover" $component }}
  {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
  {{- with get $values $key }}{{ dict $key . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- with $root.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* hawser.server is the part of a driver's container that the node and the controller share. It takes the root, the component, the driver and more arguments. */}}
{{- define "hawser.server" -}}
{{- $root := index . 0 }}{{ $values := get $root.Values (index . 1) }}{{ $driver := index . 2 }}
{{- $port := get $values.ports $driver.role | int -}}
name: {{ $driver.role }}
image: {{ include "hawser.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
args:
  - serve
  - --driver-name={{ $driver.name }}
  - --node-id=$(NODE_NAME)
  - --config=/etc/hawser/config/config.yaml
  - --classes=/etc/hawser/config/classes.json
  {{- with $root.Values.installation | default (dig "metadata" "uid" "" (lookup "v1" "Namespace" "" "kube-system")) }}
  - --installation={{ . }}
  {{- end }}
  - --http-endpoint=[$(POD_IP)]:{{ $port }}
  - --v={{ $root.Values.logLevel }}
  {{- slice . 3 | toYaml | nindent 2 }}
env:
  - name: NODE_NAME
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- range $name, $value := merge (dict) $values.env ($driver.env | default dict) }}
  - name: {{ quote $name }}
    value: {{ quote $value }}
  {{- end }}
ports:
  - name: {{ $driver.role }}
    containerPort: {{ $port }}
  {{- if eq (index . 1) "node" }}
  - {name: {{ $driver.role }}-peers, containerPort: {{ int $driver.peerPort }}}
  {{- end }}
startupProbe:
  httpGet: {path: /healthz, port: {{ $driver.role }}}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: {{ $driver.role }}}
  timeoutSeconds: 10
  failureThreshold: 6
terminationMessagePath: /run/termination-log
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- toYaml $values.resources | nindent 2 }}
{{- end }}

{{- define "hawser.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* hawser.volumeName names the volume that is mounted at a path. */}}
{{- define "hawser.volumeName" -}}
{{ regexReplaceAll "[^a-z0-9]+" (lower .) "-" | trunc -40 | printf "at-%s" | replace "--" "-" | trimSuffix "-" }}-{{ sha256sum . | trunc 6 }}
{{- end }}

{{/* hawser.configMounts and hawser.configVolumes give a driver its config, its certificate, its Secrets and what its backup targets need. */}}
{{- define "hawser.configMounts" -}}
- {name: {{ .role }}-config, mountPath: /etc/hawser/config, readOnly: true}
- {name: certificate, mountPath: /etc/hawser/peers, readOnly: true}
{{- range $dir, $_ := .secrets }}
- {name: {{ $.role }}-{{ include "hawser.volumeName" $dir }}, mountPath: {{ quote $dir }}, readOnly: true}
{{- end }}
{{- range $path, $_ := .backupPaths }}
- {name: {{ $.role }}-{{ include "hawser.volumeName" $path }}, mountPath: {{ quote $path }}, mountPropagation: HostToContainer}
{{- end }}
{{- include "hawser.tokenMounts" . }}
{{- end }}

{{- define "hawser.configVolumes" -}}
- name: {{ .role }}-config
  configMap: {name: {{ .configMap | default (print "hawser-" .role) }}}
{{- range $dir, $secret := .secrets }}
- name: {{ $.role }}-{{ include "hawser.volumeName" $dir }}
  {{- with get ($.projections | default dict) $dir }}
  projected:
    defaultMode: 256
    sources:
      - secret: {{ toJson . }}
      # This file tells the driver that it has no login here. An empty directory would be an error.
      - downwardAPI: {items: [{path: for-nodes, fieldRef: {fieldPath: metadata.uid}}]}
  {{- else }}
  secret: {secretName: {{ quote $secret }}, defaultMode: 256}
  {{- end }}
{{- end }}
{{- /* One that was made if missing would take backups on the node's own disk. */}}
{{- range $path, $_ := .backupPaths }}
- name: {{ $.role }}-{{ include "hawser.volumeName" $path }}
  hostPath: {path: {{ quote $path }}, type: Directory}
{{- end }}
{{- include "hawser.tokenVolumes" . }}
{{- end }}

{{/*
hawser.tokenMounts and hawser.tokenVolumes take a driver, and project a token for each backup target with a web identity.
Its audience keeps the API server from accepting it.
*/}}
{{- define "hawser.tokenMounts" }}
{{- range $dir, $_ := .backupTokens }}
- {name: {{ $.role }}-{{ include "hawser.volumeName" $dir }}, mountPath: {{ quote $dir }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "hawser.tokenVolumes" }}
{{- range $dir, $audience := .backupTokens }}
- name: {{ $.role }}-{{ include "hawser.volumeName" $dir }}
  projected: {sources: [{serviceAccountToken: {path: token, audience: {{ quote $audience }}, expirationSeconds: 3600}}]}
{{- end }}
{{- end }}

{{/* hawser.certificateVolume takes a Secret's name. The pod starts without the Secret, and the servers read it once it is there. */}}
{{- define "hawser.certificateVolume" -}}
- name: certificate
  secret: {secretName: {{ quote . }}, optional: true, defaultMode: 256}
{{- end }}

{{/* hawser.narrowSecrets takes the root and a driver, and keeps from its nodes what only the controller needs. */}}
{{- define "hawser.narrowSecrets" }}
{{- $root := index . 0 }}{{ $driver := index . 1 }}{{ $projections := dict }}
{{- range $dir, $onNodes := $driver.onNodes }}
  {{- $secret := get $driver.secrets $dir }}
  {{- if .own }}
    {{- $_ := set $projections $dir (dict "name" .own) }}
  {{- else if not .whole }}
    {{- $keys := list "passphrase" "previousPassphrase" }}
    {{- /* The driver takes these two in any spelling. */}}
    {{- range $key, $_ := (lookup "v1" "Secret" $root.Release.Namespace $secret).data }}
      {{- if regexMatch "^(previous)?passphrase$" (regexReplaceAll "[^a-z]" (lower $key) "") }}{{ $keys = append $keys $key }}{{ end }}
    {{- end }}
    {{- range $login := list "node.session" "discovery.sendtargets" "node.sendtargets" }}
      {{- range list "username" "password" "username_in" "password_in" }}{{ $keys = append $keys (print $login ".auth." .) }}{{ end }}
    {{- end }}
    {{- $items := list }}{{ range uniq $keys }}{{ $items = append $items (dict "key" . "path" .) }}{{ end }}
    {{- $_ := set $projections $dir (dict "name" $secret "optional" true "items" $items) }}
  {{- end }}
{{- end }}
{{- $_ := set $driver "projections" $projections }}
{{- end }}
