{{- /* helm test asks every server whether its stores and the chart's classes work there. */}}
{{- define "hawser.test" -}}
name: hawser-test
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "hawser.labels" . | replace "name: hawser" "name: hawser-test" | nindent 2 }}
annotations:
  helm.sh/hook: test
{{- end -}}

{{- range $kind := list "ServiceAccount" "Role" "RoleBinding" }}
---
apiVersion: {{ ternary "v1" "rbac.authorization.k8s.io/v1" (eq $kind "ServiceAccount") }}
kind: {{ $kind }}
metadata: {{- include "hawser.test" $ | nindent 2 }}
    helm.sh/hook-weight: "-1"
{{- if eq $kind "Role" }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- /* A running pod keeps the files of a deleted Secret, so only the API server can tell. */}}
  {{- $secrets := list }}
  {{- range concat (values ($.Values.stores | default dict)) (values ($.Values.backups | default dict)) }}
    {{- with . }}{{ $secrets = append $secrets .secretName }}{{ end }}
  {{- end }}
  {{- with compact $secrets }}
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ sortAlpha . | uniq | toJson }}, verbs: [get]}
  {{- end }}
{{- else if eq $kind "RoleBinding" }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: hawser-test}
subjects:
  - {kind: ServiceAccount, name: hawser-test, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
---
apiVersion: v1
kind: Pod
metadata: {{- include "hawser.test" . | nindent 2 }}
spec:
  restartPolicy: Never
  serviceAccountName: hawser-test
  {{- $placed := deepCopy .Values.controller }}{{ include "hawser.placement" (list . "controller" $placed) }}
  {{- pick $placed "nodeSelector" "tolerations" | toYaml | nindent 2 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext: {runAsNonRoot: true, runAsUser: 65532}
  containers:
    - name: test
      image: {{ include "hawser.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [hawser-operator, roll-call, {{ .Release.Namespace | quote }}]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {{- include "hawser.unprivileged" . | nindent 8 }}
