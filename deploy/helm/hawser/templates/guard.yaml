{{- /*
Argo CD and helm template render with no cluster, and helm rollback does not render, so checks.yaml cannot see what is
in use. These policies have the API server refuse the same change. It evaluates each once for every object of the
policy's paramKind.
*/}}
{{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- $users := dict "volumes" (list "v1" "PersistentVolume" "spec.?csi.?driver" "spec.?csi.?volumeHandle") }}
{{- if include "hawser.snapshots" . }}
{{- $_ := set $users "snapshots" (list "snapshot.storage.k8s.io/v1" "VolumeSnapshotContent" "spec.?driver" "status.?snapshotHandle.or(params.?spec.?source.?snapshotHandle)") }}
{{- end }}
{{- range $name, $user := $users }}
{{- range $kind := list "ValidatingAdmissionPolicy" "ValidatingAdmissionPolicyBinding" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: hawser-{{ $name }}-in-use
  labels: {{- include "hawser.labels" $ | nindent 4 }}
  annotations: {{- include "hawser.pruneLast" $ | nindent 4 }}
spec:
{{- if hasSuffix "Binding" $kind }}
  policyName: hawser-{{ $name }}-in-use
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  validationActions: [Deny]
{{- else }}
  # A missing CRD must not block a repair of the driver.
  failurePolicy: Ignore
  paramKind: {apiVersion: {{ index $user 0 }}, kind: {{ index $user 1 }}}
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}}
    objectSelector: {matchLabels: {app.kubernetes.io/name: hawser}}
    resourceRules:
      - apiGroups: ["", apps, rbac.authorization.k8s.io]
        apiVersions: [v1]
        resources: [configmaps, daemonsets, statefulsets, clusterroles]
        operations: [UPDATE]
  # This condition filters out most updates, at a third of the cost for each object.
  matchConditions:
    - name: changes
      expression: >-
        object.metadata.?annotations[?'csi.hawser.io/serves'].orValue('') !=
        oldObject.metadata.?annotations[?'csi.hawser.io/serves'].orValue('')
  variables:
    - name: driver
      expression: params.?{{ index $user 2 }}.orValue('')
    - name: id
      expression: params.?{{ index $user 3 }}.orValue('')
    # A static volume names no store, and needs only its driver.
    - name: isStatic
      expression: "!variables.id.matches('^[vsb]1:[a-z0-9-]+:')"
    - name: place
      expression: "variables.isStatic ? 'static' : variables.id.split(':')[1]"
    - name: isTarget
      expression: variables.id.startsWith('b1:')
    - name: needed
      expression: >-
        variables.isStatic ? variables.driver : (variables.isTarget ? 'target' : variables.driver) + '/' + variables.place
    - name: before
      expression: oldObject.metadata.?annotations[?'csi.hawser.io/serves'].orValue('')
    - name: after
      expression: object.metadata.?annotations[?'csi.hawser.io/serves'].orValue(variables.before)
  validations:
    - expression: >-
        !(variables.driver in ['csi.hawser.io', 'local.csi.hawser.io']) ||
        !(variables.needed in variables.before.split(',')) || variables.needed in variables.after.split(',') ||
        variables.place in object.metadata.?annotations[?'csi.hawser.io/may-drop'].orValue('').split(',')
      messageExpression: >-
        'these values lack the ' +
        (variables.isStatic ? 'driver ' + variables.driver : (variables.isTarget ? 'target ' : 'store ') + variables.place) +
        ', which the {{ index $user 1 }} ' + params.metadata.name +
        ' still needs. Put it back, or insist by naming ' + variables.place + ' in checks.dropStores'
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* hawser.guarded gives the annotations of an object that the policies guard. It takes the root. */}}
{{- define "hawser.guarded" }}
{{- $served := list }}
{{- range $driver := include "hawser.plan" . | fromYaml }}
  {{- $served = append $served .name }}
  {{- range $store, $_ := .stores }}{{ $served = append $served (print $driver.name "/" $store) }}{{ end }}
  {{- range $target, $_ := .config.backups }}{{ $served = append $served (print "target/" $target) }}{{ end }}
{{- end -}}
csi.hawser.io/serves: {{ uniq $served | join "," | quote }}
csi.hawser.io/may-drop: {{ (.Values.checks).dropStores | default list | join "," | quote }}
{{- end }}

{{- /* hawser.pruneLast has Argo CD delete an object only once the rest of a sync has been accepted. */}}
{{- define "hawser.pruneLast" -}}
argocd.argoproj.io/sync-options: PruneLast=true
{{- end }}
