{{/*
hawser.plan splits the stores between the two drivers and works out what each needs.
It gives YAML with the keys "local" and "network", each present only if that driver runs.
*/}}
{{- define "hawser.plan" -}}
{{- $backends := merge (.Files.Get "backends.yaml" | fromYaml) (.Files.Get "abilities.yaml" | fromYaml) }}
{{- $plan := dict }}
{{- range $role, $name := dict "local" "local.csi.hawser.io" "network" "csi.hawser.io" }}
  {{- $_ := set $plan $role (dict "role" $role "name" $name "stores" dict "kinds" dict "classes" dict "secrets" dict "onNodes" dict "hostPaths" dict "can" dict) }}
{{- end }}

{{- range $name, $store := .Values.stores }}
  {{- if $store }}
    {{- $kind := get $backends $store.backend }}
    {{- range $backends }}
      {{- if and (eq .backend $store.backend) .when (get $store .when) }}{{ $kind = . }}{{ end }}
    {{- end }}
    {{- $driver := ternary $plan.local $plan.network ($kind.nodeLocal | default false) }}
    {{- include "hawser.plan.store" (dict "driver" $driver "name" $name "store" $store "backend" $kind "kubeletDir" $.Values.kubeletDir) }}
  {{- end }}
{{- end }}

{{- range .Values.static.localPaths }}
  {{- $_ := set $plan.local.hostPaths (clean .) (dict "mountPropagation" "HostToContainer") }}
{{- end }}
{{- range .Values.node.hostPaths }}
  {{- $_ := set $plan.network.hostPaths (clean .) (dict "mountPropagation" "HostToContainer") }}
{{- end }}
{{- if .Values.static.localPaths }}{{ $_ := set $plan.local "devices" true }}{{ end }}
{{- if .Values.static.iscsi }}{{ $_ := merge $plan.network (dict "iscsiadm" true "devices" true) }}{{ end }}

{{- range $driver := $plan }}
  {{- $_ := set $driver "stateDir" (printf "%s/%s" $.Values.stateDir $driver.name | clean) }}
  {{- $_ := set $driver "socketDir" (printf "%s/plugins/%s" $.Values.kubeletDir $driver.name | clean) }}
  {{- $_ := set $driver.hostPaths $driver.stateDir (dict "mountPropagation" "Bidirectional") }}
  {{- /* The node pod always mounts these two paths. */}}
  {{- $_ := set $driver "hostPaths" (omit $driver.hostPaths "/dev" (clean $.Values.kubeletDir)) }}
  {{- $_ := set $driver "config" (dict "stores" $driver.stores) }}
  {{- with $.Values.cluster }}{{ $_ := set $driver.config "cluster" . }}{{ end }}
  {{- include "hawser.plan.keyServices" (dict "driver" $driver "services" $.Values.keyServices) }}
  {{- $_ := set $driver.can "snapshot" (and (eq (include "hawser.snapshots" $) "true") $driver.can.snapshot) }}
  {{- include "hawser.plan.backups" (list $ $driver) }}
  {{- include "hawser.plan.peers" (list $ $driver) }}
{{- end }}
{{- include "hawser.plan.switches" (list . $plan) }}

{{- if not (or $plan.local.stores .Values.static.localPaths) }}{{ $_ := unset $plan "local" }}{{ end }}
{{- if not (or $plan.network.stores .Values.static.nfs .Values.static.iscsi) }}{{ $_ := unset $plan "network" }}{{ end }}
{{- /* A set of backups that has local volumes meets on their node. */}}
{{- if and $plan.local $plan.network (dig "network" "config" "backups" false $plan) }}
  {{- $_ := set $plan.network.config.peers "localPort" $plan.local.peerPort }}
{{- end }}
{{- if not $plan }}{{ fail "there is nothing to serve: add a store to stores, or turn on a kind of volume in static" }}{{ end }}
{{- toYaml $plan }}
{{- end }}

{{/* hawser.plan.store adds one store to its driver. */}}
{{- define "hawser.plan.store" }}
{{- $config := omit .store "secretName" "nodeSecretName" "storageClass" }}
{{- if and .backend.trims (not (hasKey $config "trimEvery")) }}{{ $_ := set $config "trimEvery" "24h" }}{{ end }}
{{- include "hawser.plan.reserve" (list $config .kubeletDir) }}
{{- if or .store.secretName .store.secretDir }}
  {{- $dir := .store.secretDir | default (print "/etc/hawser/secrets/" .name) | clean }}
  {{- $secret := .store.secretName | default (base $dir) }}
  {{- if ne $secret (get .driver.secrets $dir | default $secret) }}
    {{- fail (printf "stores.%s: another store has a different Secret at %s; give each its own secretDir" .name $dir) }}
  {{- end }}
  {{- $_ := set $config "secretDir" $dir }}
  {{- $_ := set .driver.secrets $dir $secret }}
  {{- /* Where stores share a Secret, nodes get the whole Secret if any of the stores needs it. */}}
  {{- $onNodes := dict "own" .store.nodeSecretName "whole" (not .backend.noLogin) }}
  {{- $_ := set .driver.onNodes $dir (merge $onNodes (get .driver.onNodes $dir | default dict)) }}
{{- end }}
{{- $_ := set .driver.stores .name $config }}
{{- $_ := set .driver.kinds .name (pick .backend "parameters" "needsSecret" "directories") }}

{{- range .backend.can }}{{ $_ := set $.driver.can . true }}{{ end }}
{{- $_ := merge .driver (pick .backend "mounts" "iscsiadm") }}
{{- if not .backend.directories }}{{ $_ := set .driver "devices" true }}{{ end }}
{{- $_ := merge .driver.hostPaths (.backend.hostPaths | default dict) }}
{{- with get .store (.backend.pathKey | default "") }}
  {{- $_ := set $.driver.hostPaths (clean .) (dict "mountPropagation" "HostToContainer") }}
{{- end }}

{{- if and (has "provision" (.backend.can | default list)) (dig "storageClass" "create" true .store) }}
  {{- $defaults := dict "name" (print "hawser-" .name) "fsType" .backend.fsType "reclaimPolicy" "Delete" "can" .backend.can }}
  {{- $_ := set .driver.classes .name (merge (deepCopy (.store.storageClass | default dict)) $defaults) }}
{{- end }}
{{- end }}

{{/*
hawser.plan.reserve takes a store's config and kubelet's directory. By default kubelet evicts pods when 15% of its disk
is free, and removes images until 20% is. Only a required mount that kubelet is not on is known to be another disk.
*/}}
{{- define "hawser.plan.reserve" }}
{{- $config := index . 0 }}
{{- if and (eq $config.backend "local") $config.path (not (hasKey $config "reserve")) }}
  {{- $mount := toString $config.requireMount }}
  {{- if eq $mount "true" }}{{ $mount = $config.path }}{{ end }}
  {{- if or (not (hasPrefix "/" $mount)) (hasPrefix (print (clean $mount) "/") (print (clean (index . 1)) "/")) }}
    {{- $_ := set $config "reserve" "20%" }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
hawser.plan.keyServices adds the key services to a driver that has block devices to encrypt. The controller needs only
their names, and gets no Secret.
*/}}
{{- define "hawser.plan.keyServices" }}
{{- $_ := set .driver "nodeSecrets" dict }}
{{- range $name, $service := ternary .services dict (hasKey .driver "devices") }}
  {{- $config := omit $service "secretName" }}
  {{- with $service.secretName }}
    {{- $_ := set $config "secretDir" (print "/etc/hawser/key-services/" $name) }}
    {{- $_ := set $.driver.nodeSecrets $config.secretDir . }}
  {{- end }}
  {{- $token := print (include "hawser.tokenDir" .) "/token" }}
  {{- if and .vault.role (eq $token (.vault.tokenFile | default $token | clean)) }}{{ $_ := set $.driver "nodeToken" true }}{{ end }}
  {{- $_ := merge $.driver.config (dict "keyServices" (dict $name $config)) }}
{{- end }}
{{- end }}

{{/*
hawser.plan.switches takes the root and the plan. It leaves a driver only those optional abilities that are switched on,
and refuses a switch that would do nothing.
*/}}
{{- define "hawser.plan.switches" }}
{{- $values := (index . 0).Values }}{{ $plan := index . 1 }}{{ $snapshots := include "hawser.snapshots" (index . 0) }}
{{- range $plan }}{{ $_ := set .can "health" .can.provision }}{{ end }}
{{- /* A static LUN's PersistentVolume says whether it can be fenced. */}}
{{- if $plan.network.iscsiadm }}{{ $_ := set $plan.network.can "fence" true }}{{ end }}
{{- /* Nothing fences a local volume, but failover can promote its standby. */}}
{{- if and $plan.local.can.snapshot (include "hawser.maxStandbyLag" $values) }}
  {{- $_ := set $plan.local.can "fence" true }}
{{- end }}
{{- /* Any driver that makes backups can make groups of them. */}}
{{- range $plan }}{{ $_ := set . "groupBackups" (and ($values.groupSnapshots).enabled (not (empty .config.backups))) }}{{ end }}
{{- range $switch, $ability := dict "groupSnapshots" "groupSnapshot" "changedBlockTracking" "changedBlocks"
  "volumeAttributesClasses" "modify" "volumeHealth" "health" "failover" "fence" }}
  {{- if not (get $values $switch | default dict).enabled }}
    {{- range $plan }}{{ $_ := unset .can $ability }}{{ end }}
  {{- else if not (or (get $plan.local.can $ability) (get $plan.network.can $ability) (and (eq $ability "groupSnapshot") $plan.network.groupBackups)) }}
    {{- $kind := ternary "network store" "store" (has $ability (list "modify" "fence")) }}
    {{- $hint := ternary ", and the promotion of local volumes' standbys needs snapshots.enabled" "" (eq $ability "fence") }}
    {{- fail (printf "%s.enabled is set, but no %s in stores supports it%s" $switch $kind $hint) }}
  {{- else if and (has $ability (list "groupSnapshot" "changedBlocks")) (not $snapshots) }}
    {{- fail (printf "%s.enabled needs snapshots.enabled" $switch) }}
  {{- end }}
{{- end }}
{{- end }}

{{/*
hawser.snapshots takes the root, and gives nothing if snapshots are off. With "auto" they are on if the cluster serves
their API. They are also on if another value needs them, since helm template knows nothing of the cluster.
*/}}
{{- define "hawser.snapshots" }}
{{- if eq (toString .Values.snapshots.enabled) "auto" }}
  {{- $needed := or (compact (values (.Values.backups | default dict))) (.Values.groupSnapshots).enabled (.Values.changedBlockTracking).enabled }}
  {{- if or $needed (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1") }}true{{ end }}
{{- else if .Values.snapshots.enabled }}true{{ end }}
{{- end }}

{{/* hawser.maxStandbyLag takes the values, and gives nothing for zero. With --reuse-values the value may be missing. */}}
{{- define "hawser.maxStandbyLag" }}
{{- $lag := (.failover).maxStandbyLag | default "2m" }}{{ if regexMatch "[1-9]" $lag }}{{ $lag }}{{ end }}
{{- end }}

{{/* hawser.promotes takes the root, and gives nothing unless the operator promotes standbys. */}}
{{- define "hawser.promotes" }}
{{- if dig "local" "can" "fence" false (include "hawser.plan" . | fromYaml) }}true{{ end }}
{{- end }}

{{/* hawser.plan.peers takes the root and a driver's plan, and adds the channel between its controller and its nodes. */}}
{{- define "hawser.plan.peers" }}
{{- $root := index . 0 }}{{ $driver := index . 1 }}{{ $peers := $root.Values.peers | default dict }}
{{- $local := eq $driver.role "local" }}
{{- $listen := ternary ($peers.listen | default ":9826") ($peers.networkListen | default ":9829") $local }}
{{- $addresses := list }}
{{- $named := $peers.addresses | default (list (printf "hawser-peers.%s.svc" $root.Release.Namespace)) }}
{{- range regexFindAll `[^\s,]+` (join "," $named) -1 }}
  {{- $address := ternary (printf "[%s]" .) . (regexMatch `^[^[]*:.*:` .) }}
  {{- $host := regexReplaceAll `:\d+$` $address "" }}
  {{- /* A port in an address is the local driver's. */}}
  {{- $addresses = append $addresses (ternary $address (print $host $listen) (and $local (ne $host $address))) }}
{{- end }}
{{- $_ := set $driver.config "peers" (dict "listen" $listen "addresses" (uniq $addresses) "secretDir" "/etc/hawser/peers") }}
{{- if and $local $peers.replaceStandbyAfter }}{{ $_ := set $driver.config.peers "replaceStandbyAfter" $peers.replaceStandbyAfter }}{{ end }}
{{- $_ := set $driver "peerPort" (trimPrefix ":" $listen | int) }}
{{- end }}

{{/* hawser.plan.backups takes the root and a driver's plan, and adds the backup targets. */}}
{{- define "hawser.plan.backups" }}
{{- $root := index . 0 }}{{ $driver := index . 1 }}{{ $targets := dict }}
{{- range list "backupSecrets" "backupPaths" "backupTokens" }}{{ $_ := set $driver . dict }}{{ end }}
{{- range $name, $target := $root.Values.backups }}
  {{- if and $target (not (include "hawser.snapshots" $root)) }}{{ fail "backups needs snapshots.enabled" }}{{ end }}
  {{- if and $target $driver.can.snapshot }}
    {{- $dir := print "/etc/hawser/backups/" $name }}
    {{- $_ := set $targets $name (set (omit $target "secretName" "deletionPolicy" "verify") "secretDir" $dir) }}
    {{- $_ := set $driver.backupSecrets $dir $target.secretName }}
    {{- with $target.webIdentity }}
      {{- $tokenDir := print "/etc/hawser/identities/" $name }}
      {{- $_ := set (get $targets $name) "webIdentity" (set (omit . "audience") "tokenFile" (print $tokenDir "/token")) }}
      {{- $_ := set $driver.backupTokens $tokenDir (trim (.audience | default "sts.amazonaws.com")) }}
    {{- end }}
    {{- with $target.path }}{{ $_ := set $driver.backupPaths (clean .) true }}{{ end }}
  {{- end }}
{{- end }}
{{- with $targets }}{{ $_ := set $driver.config "backups" . }}{{ end }}
{{- end }}

{{/*
hawser.plan.component takes a plan and "node" or "controller", and leaves in the plan what that component may have.
Only the server that holds a driver's data gets the backup targets: for local stores the node's, else the controller's.
*/}}
{{- define "hawser.plan.component" }}
{{- $onNode := eq (index . 1) "node" }}
{{- range index . 0 }}
  {{- if $onNode }}
    {{- $_ := merge .secrets .nodeSecrets }}
  {{- else if eq .role "local" }}
    {{- $_ := set . "secrets" dict }}
  {{- end }}
  {{- if eq (eq .role "local") $onNode }}
    {{- $_ := merge .secrets .backupSecrets }}
  {{- else if .config.backups }}
    {{- $_ := set . "config" (omit .config "backups") }}
    {{- $_ := set . "configMap" (print "hawser-" .role "-stores") }}
    {{- $_ := unset (unset . "backupPaths") "backupTokens" }}
  {{- end }}
{{- end }}
{{- end }}

{{/* hawser.hasBackups takes the root, and gives nothing unless a driver has a target. */}}
{{- define "hawser.hasBackups" }}
{{- range include "hawser.plan" . | fromYaml }}{{ if .config.backups }}true{{ end }}{{ end }}
{{- end }}
