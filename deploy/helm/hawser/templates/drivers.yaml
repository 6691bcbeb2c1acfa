{{- range include "hawser.plan" . | fromYaml }}
{{- $local := eq .role "local" }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .name }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
  annotations:
    csi.hawser.io/namespace: {{ $.Release.Namespace | quote }}
spec:
  attachRequired: {{ not $local }}
  storageCapacity: {{ $local }}
  fsGroupPolicy: {{ ternary "File" "ReadWriteOnceWithFSType" $local }}
  podInfoOnMount: true
  seLinuxMount: {{ $.Values.seLinuxMount }}
  volumeLifecycleModes: [Persistent]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hawser-{{ .role }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
  annotations:
    csi.hawser.io/driver: {{ .name }}
    csi.hawser.io/static: {{ toJson $.Values.static | quote }}
data:
  config.yaml: |
    {{- toYaml .config | nindent 4 }}
{{- end }}
