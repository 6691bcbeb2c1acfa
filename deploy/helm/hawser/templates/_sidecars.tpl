{{/* hawser.sidecarsOf takes a driver, and lists its sidecars by their keys in the value "sidecars" and in rules.yaml. */}}
{{- define "hawser.sidecarsOf" }}
{{- $wanted := dict "attacher" (eq .role "network") "provisioner" .can.provision "resizer" .can.grow
  "snapshotter" .can.snapshot "healthMonitor" .can.health "snapshotMetadata" .can.changedBlocks }}
{{- range $sidecar, $runs := $wanted }}
{{- if $runs }}
- {{ $sidecar }}
{{- end }}
{{- end }}
{{- end }}

{{/* hawser.metadataPorts takes a driver, and gives the ports of its snapshot-metadata sidecar and of the Service. */}}
{{- define "hawser.metadataPorts" -}}
{{ ternary "{grpc: 9830, http: 9831, service: 6444}" "{grpc: 9824, http: 9825, service: 6443}" (eq .role "local") }}
{{- end }}

{{/* hawser.sidecar is a sidecar's container. It takes the root, the driver and the sidecar. */}}
{{- define "hawser.sidecar" -}}
{{- $root := index . 0 }}{{ $driver := index . 1 }}{{ $sidecar := index . 2 }}
{{- $local := eq $driver.role "local" -}}
- name: {{ $driver.role }}-{{ kebabcase $sidecar }}
  image: {{ get $root.Values.sidecars $sidecar | required (printf "set sidecars.%s to the image to run" $sidecar) | quote }}
  imagePullPolicy: {{ $root.Values.image.pullPolicy }}
  args:
    - --csi-address=/csi/csi.sock
    - --timeout={{ $root.Values.sidecars.timeout }}
    - --v={{ $root.Values.logLevel }}
    {{- if eq $sidecar "snapshotMetadata" }}
    {{- $ports := include "hawser.metadataPorts" $driver | fromYaml }}
    - --port={{ $ports.grpc }}
    - --http-endpoint=:{{ $ports.http }}
    - --tls-cert=/tls/tls.crt
    - --tls-key=/tls/tls.key
    - {{ print "--audience=" $root.Values.changedBlockTracking.audience | quote }}
    {{- else }}
    {{- /* Each lease is named after its sidecar and its driver, so the two drivers' sidecars share none. */}}
    - --leader-election
    {{- end }}
    {{- if has $sidecar (list "provisioner" "attacher" "resizer" "snapshotter") }}
    {{- /* At the default of five requests a second, a sidecar is the slowest part of making many volumes. */}}
    - --kube-api-qps=50
    - --kube-api-burst=100
    {{- end }}
    {{- if has $sidecar (list "provisioner" "snapshotter") }}
    - --extra-create-metadata
    {{- end }}
    {{- /* Only by a retry does Kubernetes learn that a copy or a backup is done, or that a node is back. */}}
    {{- $polls := has $sidecar (list "provisioner" "snapshotter") | and (or $local $driver.config.backups) }}
    {{- if or $polls (and $local (eq $sidecar "resizer")) }}
    - --retry-interval-max=10s
    {{- end }}
    {{- if and $local (eq $sidecar "provisioner") }}
    - --strict-topology
    - --immediate-topology=false
    - --enable-capacity
    {{- /* The StatefulSet owns the capacity objects, so that they outlive a pod. */}}
    - --capacity-ownerref-level=1
    {{- /* A create or a delete refreshes its own node at once. Only the poll finds a node that was silent. */}}
    - --capacity-poll-interval={{ $root.Values.sidecars.capacityPollInterval | default "10s" }}
    {{- /* A node that has just hung holds a thread for each class. The queue merges no repeats, so it must keep up. */}}
    - --capacity-threads=32
    - --kube-api-capacity-qps=100
    - --kube-api-capacity-burst=200
    {{- end }}
    {{- if eq $sidecar "resizer" }}
    - --handle-volume-inuse-error=false
    - --feature-gates=VolumeAttributesClass={{ hasKey $driver.can "modify" }}
    {{- end }}
    {{- if eq $sidecar "snapshotter" }}
    - --feature-gates=CSIVolumeGroupSnapshot={{ or (hasKey $driver.can "groupSnapshot") $driver.groupBackups | default false }}
    {{- /* The snapshot-controller resets a group's members to their first status, and only a resync mends that. */}}
    {{- if $driver.groupBackups }}
    - --resync-period=1m
    {{- end }}
    {{- /* It serves every node, and ten slow snapshots would hold all of its default threads. */}}
    {{- if $local }}
    - --worker-threads=100
    {{- end }}
    {{- end }}
  env:
    - name: POD_NAME
      valueFrom: {fieldRef: {fieldPath: metadata.name}}
    - name: NAMESPACE
      valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
  terminationMessagePolicy: FallbackToLogsOnError
  resources: {{- toYaml $root.Values.sidecars.resources | nindent 4 }}
  securityContext: {{- include "hawser.unprivileged" . | nindent 4 }}
  volumeMounts:
    - {name: {{ $driver.role }}-socket, mountPath: /csi}
    {{- if eq $sidecar "snapshotMetadata" }}
    - {name: snapshot-metadata-tls, mountPath: /tls, readOnly: true}
    {{- end }}
{{- end }}
