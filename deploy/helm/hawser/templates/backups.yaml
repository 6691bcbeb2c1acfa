{{- $schedules := dict }}
{{- range $name, $schedule := .Values.backupSchedules }}
  {{- with $schedule }}
    {{- if not (get ($.Values.backups | default dict) .target) }}
      {{- fail (printf "backupSchedules.%s.target is %s, which backups does not have" $name .target) }}
    {{- else if (get $.Values.backups .target).readOnly }}
      {{- fail (printf "backupSchedules.%s.target is %s, which has readOnly: true; remove that, or the schedule" $name .target) }}
    {{- end }}
    {{- if and (not .offered) (not (hasKey . "selector")) }}
      {{- fail (printf "backupSchedules.%s needs a selector of claims, in which {} selects all, or offered: true" $name) }}
    {{- else if and .offered (eq $name "none") }}
      {{- fail "backupSchedules.none cannot be offered, since tenants write that name to choose no schedule" }}
    {{- end }}
    {{- include "hawser.check.cron" (list $name .cron) }}
    {{- include "hawser.check.timeZone" (list $name (.timeZone | default "UTC")) }}
    {{- $_ := set $schedules $name . }}
  {{- end }}
{{- end }}

{{- range $driver := include "hawser.plan" . | fromYaml }}
{{- $kinds := dict "VolumeSnapshotClass" "snapshot.storage.k8s.io/v1" }}
{{- if .groupBackups }}{{ $_ := set $kinds "VolumeGroupSnapshotClass" "groupsnapshot.storage.k8s.io/v1" }}{{ end }}
{{- range $target, $_ := .config.backups }}
{{- range $kind, $apiVersion := $kinds }}
---
apiVersion: {{ $apiVersion }}
kind: {{ $kind }}
metadata:
  name: hawser-{{ $driver.role }}-{{ $target }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
driver: {{ $driver.name }}
parameters: {backupTo: {{ quote $target }}}
deletionPolicy: {{ dig $target "deletionPolicy" "Retain" $.Values.backups }}
{{- end }}
{{- end }}
{{- end }}

{{- if include "hawser.hasBackups" . }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hawser-backups
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hawser.labels" . | nindent 4 }}
data:
  schedules.yaml: |
    {{- toYaml $schedules | nindent 4 }}
---
# For restoreFrom: which namespaces may have the backups that were made under their names. The controller and
# administrators write its data, and an upgrade leaves that alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: hawser-namespaces
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hawser.labels" . | nindent 4 }}
{{- else if compact (values (.Values.backups | default dict)) }}
{{- fail "backups is set, but no store in stores makes snapshots" }}
{{- end }}
