{{- $plan := include "hawser.plan" . | fromYaml }}
{{- $rules := .Files.Get "rules.yaml" | fromYaml }}
{{- $anyNamespace := has "*" .Values.controller.secretNamespaces }}

{{- /* Each account gets the rules, in rules.yaml, of the jobs that run under it. The nodes' account has none. */}}
{{- $controller := dict
  "nodes" $plan.local
  "capacity" (dig "local" "can" "provision" false $plan)
  "secrets" (and $plan.network $anyNamespace)
  "restoreFrom" (include "hawser.hasBackups" .)
  "groupSnapshots" .Values.groupSnapshots.enabled
  "volumeAttributesClasses" .Values.volumeAttributesClasses.enabled }}
{{- range $plan }}
  {{- range include "hawser.sidecarsOf" . | fromYamlArray }}{{ $_ := set (set $controller . true) "leaderElection" true }}{{ end }}
{{- end }}
{{- $failover := (.Values.failover).enabled }}{{ $backups := include "hawser.hasBackups" . }}
{{- $promotes := include "hawser.promotes" . }}
{{- $operator := dict "strandedControllers" true "claimMetrics" true "certificates" (not (.Values.peers).secretName)
  "promotion" $promotes "wakeStatefulSets" (and $promotes (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version))
  "failover" $failover "backups" $backups "leaderElection" (or $failover $backups) }}
{{- $accounts := dict "hawser-node" dict "hawser-controller" $controller "hawser-operator" $operator }}

{{- range $account, $jobs := $accounts }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "hawser.labels" $ | nindent 4 }}
{{- $scopes := dict "cluster" (list $account "") "namespace" (list $account $.Release.Namespace) "heartbeats" (list "hawser-heartbeats" "kube-node-lease")
  "journals" (list $account "hawser-promotions") }}
{{- range $scope, $role := $scopes }}
  {{- $granted := list }}
  {{- range $job, $runs := $jobs }}
    {{- if $runs }}{{ $granted = concat $granted (dig $job $scope list $rules) | uniq }}{{ end }}
  {{- end }}
  {{- with $granted }}{{ include "hawser.grant" (list $ $account (first $role) (last $role) .) }}{{ end }}
{{- end }}
{{- end }}

{{- if $promotes }}
---
# The journals of promotions are Secrets, and the right to list them must not reach those of the release's namespace.
apiVersion: v1
kind: Namespace
metadata:
  name: hawser-promotions
  labels: {{- include "hawser.labels" . | nindent 4 }}
  # The claims of an unfinished promotion stay held until someone follows its journal.
  annotations: {helm.sh/resource-policy: keep, argocd.argoproj.io/sync-options: "Prune=false,Delete=false"}
{{- end }}

{{- if and $plan.network (not $anyNamespace) }}
{{- range .Values.controller.secretNamespaces }}
{{- include "hawser.grant" (list $ "hawser-controller" "hawser-secrets" . $rules.secrets.cluster) }}
{{- end }}
{{- end }}

{{- /* hawser.grant takes the root, an account, the role's name, its namespace (empty for the whole cluster) and its rules. */}}
{{- define "hawser.grant" }}
{{- $root := index . 0 }}{{ $account := index . 1 }}{{ $name := index . 2 }}{{ $namespace := index . 3 }}{{ $rules := index . 4 }}
{{- $role := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- range $kind := list $role (print $role "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "hawser.labels" $root | nindent 4 }}
  {{- /* Otherwise a refused upgrade would still remove permissions that the sidecars need for the stores in use. */}}
  {{- if eq $kind "ClusterRole" }}
  annotations: {{- include "hawser.guarded" $root | nindent 4 }}
  {{- end }}
{{- if eq $kind $role }}
rules:
  {{- range $rules }}
  - apiGroups: [{{ .group | default "" | quote }}]
    resources: [{{ join ", " .resources }}]
    {{- with .names }}
    resourceNames: [{{ join ", " . }}]
    {{- end }}
    verbs: [{{ join ", " .verbs }}]
  {{- end }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $root.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}
