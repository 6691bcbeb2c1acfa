{{- /*
Whoever can create a Secret or change a pod in kube-system can get the token of any account there. RBAC cannot narrow
those rights to what hawser-operator does with them, so these policies do.
*/}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- range $resource := list "pods" "secrets" }}
{{- range $kind := list "ValidatingAdmissionPolicy" "ValidatingAdmissionPolicyBinding" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: hawser-operator-{{ $resource }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
  annotations: {{- include "hawser.pruneLast" $ | nindent 4 }}
spec:
{{- if hasSuffix "Binding" $kind }}
  policyName: hawser-operator-{{ $resource }}
  validationActions: [Deny]
{{- else }}
  failurePolicy: Fail
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ $.Release.Namespace }}:hawser-operator'
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [{{ $resource }}]
  {{- if eq $resource "secrets" }}
        operations: [CREATE, UPDATE]
  validations:
    # Kubernetes would fill a Secret of the type service-account-token with a token.
    - expression: >-
        object.metadata.name in ['hawser-authority', 'hawser-node-tls', 'hawser-controller-tls'] &&
        (request.operation == 'UPDATE' || object.type == 'csi.hawser.io/certificates')
      message: hawser-operator may write only its three Secrets of certificates
  {{- else }}
        {{- /* Failover deletes any pod of a lost node. */}}
        operations: [UPDATE{{ if not ($.Values.failover).enabled }}, DELETE{{ end }}]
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
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if include "hawser.promotes" . }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: hawser-operator-promotions
  labels: {{- include "hawser.labels" . | nindent 4 }}
  annotations: {{- include "hawser.pruneLast" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConditions:
    - name: operator
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:hawser-operator'
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [UPDATE]}
      - {apiGroups: [apps], apiVersions: [v1], resources: [statefulsets], operations: [UPDATE]}
  validations:
    - expression: >-
        request.kind.kind != 'PersistentVolume' ||
        dyn(oldObject).spec.?csi.?driver.orValue('') == 'local.csi.hawser.io'
      message: hawser-operator may change only the PersistentVolumes of local.csi.hawser.io
    - expression: >-
        request.kind.kind != 'StatefulSet' ||
        object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      message: hawser-operator may change only the annotations of a StatefulSet
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: hawser-operator-promotions
  labels: {{- include "hawser.labels" . | nindent 4 }}
  annotations: {{- include "hawser.pruneLast" . | nindent 4 }}
spec:
  policyName: hawser-operator-promotions
  validationActions: [Deny]
{{- end }}
{{- end }}
