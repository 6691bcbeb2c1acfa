{{- with .Values.changedBlockTracking }}
{{- if .enabled -}}
apiVersion: v1
kind: Service
metadata:
  name: hawser-snapshot-metadata
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
spec:
  selector: {{- include "hawser.selector" "controller" | nindent 4 }}
  ports:
    - {name: grpc, port: 6443, targetPort: 9824}
---
apiVersion: cbt.storage.k8s.io/v1beta1
kind: SnapshotMetadataService
metadata:
  name: csi.hawser.io
  labels: {{- include "hawser.labels" $ | nindent 4 }}
spec:
  address: hawser-snapshot-metadata.{{ $.Release.Namespace }}.svc:6443
  audience: {{ quote .audience }}
  caCert: {{ required "changedBlockTracking.enabled needs changedBlockTracking.caCert" .caCert | b64enc }}
{{- end }}
{{- end }}
