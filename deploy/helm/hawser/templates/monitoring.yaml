{{- /*
The operator's metrics name claims only to a scraper that sends this Secret's token. Kubernetes makes the token, so
it stays the same however the chart is rendered. The ServiceAccount has no permissions.
*/}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: hawser-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hawser.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Secret
metadata:
  name: hawser-metrics
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "hawser.labels" . | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: hawser-metrics}
type: kubernetes.io/service-account-token
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hawser
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.monitoring.labels (include "hawser.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hawser}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    {{- $ports := include "hawser.plan" . | fromYaml | keys | sortAlpha }}
    {{- $ports = append $ports "operator" }}
    {{- if include "hawser.hasBackups" . }}{{ $ports = append $ports "backups" }}{{ end }}
    {{- range $ports }}
    - port: {{ . }}
      path: /metrics
      {{- if has . (list "operator" "backups") }}
      authorization: {credentials: {name: hawser-metrics, key: token}}
      {{- end }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: hawser
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict) .Values.monitoring.labels (include "hawser.labels" . | fromYaml) | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hawser-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (dict "grafana_dashboard" "1") .Values.monitoring.labels (include "hawser.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  hawser.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
