{{- /* This template renders nothing. It refuses the mistakes that can be known without a node, and names them all at once. */}}
{{- $checks := .Values.checks | default dict }}
{{- $plan := include "hawser.plan" . | fromYaml }}
{{- $found := dict "mistakes" list }}
{{- /* helm template asks no cluster, and every lookup then finds nothing. */}}
{{- $live := lookup "v1" "Namespace" "" "kube-system" }}

{{- include "hawser.check.ports" (list . $plan) }}

{{- if and $live (include "hawser.snapshots" .) (not (.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) }}
  {{- fail "snapshots and backups need the snapshot API, which this cluster lacks. Install it first: docs/tasks/install.md has the two commands" }}
{{- end }}

{{- $peers := .Values.peers | default dict }}
{{- if and $peers.controllerSecretName (not $peers.secretName) }}
  {{- fail "peers.controllerSecretName needs peers.secretName, since one authority must sign both certificates" }}
{{- end }}
{{- with $peers.secretName }}
  {{- if has . (list $peers.controllerSecretName "hawser-controller-tls" "hawser-authority") }}
    {{- fail (printf "peers.secretName is %s, with which any node could act as the controller; give the nodes a Secret of their own" .) }}
  {{- end }}
{{- end }}
{{- if and (dig "local" "can" "provision" false $plan) (eq (int .Values.controller.replicas) 0) }}
  {{- fail "controller.replicas is 0, and no local volume is made or deleted without the controller; set it to 1" }}
{{- end }}

{{- if dig "values" true $checks }}
  {{- $names := .Files.Get "mount-options.yaml" | fromYaml }}
  {{- range $driver := $plan }}
    {{- $secrets := concat (values .backupSecrets) (values .secrets) (values .nodeSecrets) (list $peers.secretName $peers.controllerSecretName) }}
    {{- range .onNodes }}{{ $secrets = append $secrets .own }}{{ end }}
    {{- range $secret := compact $secrets | sortAlpha }}
      {{- if and $live (not (lookup "v1" "Secret" $.Release.Namespace $secret)) }}
        {{- include "hawser.mistake" (list $found "the Secret %s is not in the namespace %s; create it first" $secret $.Release.Namespace) }}
      {{- end }}
    {{- end }}
    {{- range $name, $store := .stores }}
      {{- $one := dict "found" $found "name" $name "store" $store "kind" (get $driver.kinds $name) "names" $names "targets" ($driver.config.backups | default dict) }}
      {{- $_ := set $one "class" (get $driver.classes $name | default dict) }}
      {{- include "hawser.check.secret" $one }}
      {{- include "hawser.check.parameters" $one }}
      {{- include "hawser.check.mountOptions" $one }}
      {{- if eq $store.backend "local" }}{{ include "hawser.check.place" (list $one $driver.stores) }}{{ end }}
    {{- end }}
  {{- end }}
  {{- if and $plan.network .Values.controller.stateClaimName }}{{ include "hawser.check.stateClaim" (list . $found) }}{{ end }}
{{- end }}
{{- with $found.mistakes }}
  {{- fail (printf "\n%s\nIf one of these is no mistake, set checks.values=false." (join "\n" (uniq .))) }}
{{- end }}

{{- if and $live .Release.IsUpgrade }}
  {{- $held := list }}
  {{- range $volume := (lookup "v1" "PersistentVolume" "" "").items }}
    {{- with .spec.csi }}
      {{- $held = append $held (print .driver " " .volumeHandle) }}
      {{- $role := get (dict "local.csi.hawser.io" "local" "csi.hawser.io" "network") .driver }}
      {{- if and $role (not (or (hasKey $plan $role) (hasPrefix "v1:" .volumeHandle) (has "static" ($checks.dropStores | default list)))) }}
        {{- fail (printf "these values lack the driver %s, which the static PersistentVolume %s still needs. Turn on its kind of volume in static, or insist with --set 'checks.dropStores={static}'" .driver $volume.metadata.name) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- if .Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1" }}
    {{- range (lookup "snapshot.storage.k8s.io/v1" "VolumeSnapshotContent" "" "").items }}
      {{- $held = append $held (print .spec.driver " " (dig "status" "snapshotHandle" (.spec.source.snapshotHandle | default "") .)) }}
    {{- end }}
  {{- end }}
  {{- $dropped := dict }}
  {{- range $held }}
    {{- with regexFind `^(local\.)?csi\.hawser\.io b1:[a-z0-9-]+:` . }}
      {{- $target := index (splitList ":" .) 1 }}
      {{- if not (or (get ($.Values.backups | default dict) $target) (has $target ($checks.dropStores | default list))) }}
        {{- fail (printf "these values lack the backup target %s, which VolumeSnapshotContents still refer to. They could be neither restored nor deleted. Put it back, or insist with --set 'checks.dropStores={%s}'" $target $target) }}
      {{- end }}
    {{- end }}
    {{- with regexFind `^(local\.)?csi\.hawser\.io [sv]1:[a-z0-9-]+:` . }}
      {{- $store := index (splitList ":" .) 1 }}
      {{- $kept := dig (ternary "local" "network" (hasPrefix "local." .)) "stores" $store nil $plan }}
      {{- if not (or $kept (has $store ($checks.dropStores | default list))) }}
        {{- $_ := set $dropped $store (add1 (get $dropped $store | default 0)) }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- range $store, $count := $dropped }}
    {{- fail (printf "these values lack the store %s, which still has %d volumes or snapshots. They could be neither mounted nor deleted. Put the store back (a helm rollback may have dropped it), or insist with --set 'checks.dropStores={%s}'" $store $count (keys $dropped | sortAlpha | join ",")) }}
  {{- end }}
{{- end }}

{{- /* hawser.mistake takes the dict that has the list of mistakes, a format and its arguments. */}}
{{- define "hawser.mistake" }}
  {{- $found := index . 0 }}{{ $text := index . 1 }}
  {{- range slice . 2 }}{{ $parts := regexSplit "%s" $text 2 }}{{ $text = print (first $parts) (toString .) (last $parts) }}{{ end }}
  {{- $_ := set $found "mistakes" (append $found.mistakes $text) }}
{{- end }}

{{- /* hawser.check.ports takes the root and the plan. Node pods use the host's ports, and so does a controller that mounts a store. */}}
{{- define "hawser.check.ports" }}
  {{- $values := (index . 0).Values }}{{ $plan := index . 1 }}{{ $node := dict }}{{ $controller := dict }}
  {{- range $role, $driver := $plan }}
    {{- $_ := set $node (print "node.ports." $role) (get $values.node.ports $role) }}
    {{- $_ := set $node (ternary "peers.listen" "peers.networkListen" (eq $role "local")) .peerPort }}
    {{- $_ := set $controller (print "controller.ports." $role) (get $values.controller.ports $role) }}
    {{- if .can.changedBlocks }}
      {{- range $use, $port := omit (include "hawser.metadataPorts" . | fromYaml) "service" }}
        {{- $_ := set $controller (printf "the %s port of %s-snapshot-metadata" $use $role) $port }}
      {{- end }}
    {{- end }}
  {{- end }}
  {{- $taken := dict }}
  {{- range list $node $controller }}
    {{- if not (dig "network" "mounts" false $plan) }}{{ $taken = dict }}{{ end }}
    {{- range $key, $number := . }}
      {{- $port := int $number | toString }}
      {{- with get $taken $port }}{{ fail (printf "%s and %s are both %s; give each its own port" . $key $port) }}{{ end }}
      {{- $_ := set $taken $port $key }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* hawser.check.stateClaim takes the root and the mistakes. The controller cannot wait for a volume that it must make. */}}
{{- define "hawser.check.stateClaim" }}
  {{- $root := index . 0 }}{{ $name := $root.Values.controller.stateClaimName }}
  {{- $claim := (lookup "v1" "PersistentVolumeClaim" $root.Release.Namespace $name).spec | default dict }}
  {{- if and $claim.storageClassName (not $claim.volumeName) }}
    {{- $driver := (lookup "storage.k8s.io/v1" "StorageClass" "" $claim.storageClassName).provisioner | default "" }}
    {{- if hasSuffix "csi.hawser.io" $driver }}
      {{- include "hawser.mistake" (list (index . 1) "controller.stateClaimName is %s, whose volume the controller would have to make before it could start; give the claim another driver's class" $name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "hawser.check.secret" }}
  {{- $own := hasKey (.class.parameters | default dict) "csi.storage.k8s.io/provisioner-secret-name" }}
  {{- if and .kind.needsSecret .class (not .store.secretDir) (not $own) }}
    {{- include "hawser.mistake" (list .found "stores.%s has no Secret, so its class could make no volume; give it a secretName, or set storageClass.create=false if your own classes and volumes name their Secrets" .name) }}
  {{- end }}
{{- end }}

{{- define "hawser.check.parameters" }}
  {{- $accepted := dict }}{{ range $key, $values := .kind.parameters }}{{ $_ := set $accepted (lower $key) $values }}{{ end }}
  {{- $given := dict }}
  {{- range $key, $value := .class.parameters }}{{ $_ := set $given (trim $key | lower) (toString $value | trim | lower) }}{{ end }}
  {{- $directories := or .kind.directories (eq (get $given "layout") "directory") }}
  {{- $off := list "" "false" "no" "off" "0" }}
  {{- range $typed, $_ := .class.parameters }}
    {{- $key := trim $typed | lower }}{{ $value := get $given $key }}{{ $values := get $accepted $key }}
    {{- $where := printf "stores.%s.storageClass.parameters.%s" $.name $typed }}
    {{- $choices := ternary (concat $off (list "true" "yes" "on" "1")) (append (splitList ", " (lower $values)) "") (eq $values "true, false") }}
    {{- /* A value may be a list, and an item may have a value of its own. */}}
    {{- $strange := false }}
    {{- range splitList "," $value }}{{ $strange = or $strange (not (has (splitList "=" . | first | trim) $choices)) }}{{ end }}
    {{- if hasPrefix "csi.storage.k8s.io/" $key }}
    {{- else if not (hasKey $accepted $key) }}
      {{- include "hawser.mistake" (list $.found "%s is not one of %s" $where (keys $.kind.parameters | sortAlpha | join ", ")) }}
    {{- else if and $values $strange }}
      {{- include "hawser.mistake" (list $.found "%s must be one of %s" $where $values) }}
    {{- else if and (eq $key "store") (ne $value $.name) }}
      {{- include "hawser.mistake" (list $.found "%s names another store; leave it out" $where) }}
    {{- else if and (eq $key "restorefrom") $value (not (hasKey $.targets $value)) }}
      {{- include "hawser.mistake" (list $.found "%s is %s, which backups does not have" $where $value) }}
    {{- else if and $directories (not (has $value $off)) (has $key (list "encrypted" "mkfsoptions" "iopslimit" "bandwidthlimitinkbps" "standbyevery")) }}
      {{- include "hawser.mistake" (list $.found "%s is for volumes on a block device, and these are directories" $where) }}
    {{- else if and (eq $key "standbyevery") (not (has $value (list "" "0" "0s"))) }}
      {{- if ne $.store.backend "local" }}
        {{- include "hawser.mistake" (list $.found "%s is for local stores, and these volumes outlive their node already" $where) }}
      {{- else if not (regexMatch `^(\d*\.?\d+(h|m|s))+$` $value) }}
        {{- include "hawser.mistake" (list $.found "%s must be a time from 1s to 24h, such as 10s or 5m" $where) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "hawser.check.mountOptions" }}
  {{- $types := list "ext4" "xfs" }}
  {{- if eq .store.backend "nfs" }}{{ $types = list "nfs" }}
  {{- else if has .class.fsType $types }}{{ $types = list .class.fsType }}{{ end }}
  {{- $known := splitList " " .names.any }}
  {{- range $types }}{{ $known = concat $known (splitList " " (get $.names .)) }}{{ end }}
  {{- $options := concat (.class.mountOptions | default list) (list (join "," (.store.mountOptions | default list))) }}
  {{- range splitList "," (regexReplaceAll `"[^"]*"` (join "," $options) "") }}
    {{- $name := splitList "=" . | first | trim }}
    {{- if and $name (not (or (has $name $known) (has (trimPrefix "no" $name) $known) (hasPrefix "x-" $name))) }}
      {{- include "hawser.mistake" (list $.found "stores.%s: %s is not a mount option that Hawser takes for %s" $.name $name (join " or " $types)) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* hawser.check.place allows two stores in one place if each is limited to some nodes. */}}
{{- define "hawser.check.place" }}
  {{- $one := index . 0 }}{{ $this := $one.store }}
  {{- range $name, $other := index . 1 }}
    {{- $inside := and $this.path $other.path (hasPrefix (print (clean $other.path) "/") (print (clean $this.path) "/")) }}
    {{- $samePool := and $this.thinPool (eq (print $this.volumeGroup "/" $this.thinPool) (print $other.volumeGroup "/" $other.thinPool)) }}
    {{- if and (ne $name $one.name) (or $inside $samePool) (not (and $this.nodes $other.nodes)) }}
      {{- include "hawser.mistake" (list $one.found "the stores %s share a place, so each would promise the other's room; keep one, and write a second StorageClass for it" (list $name $one.name | sortAlpha | join " and ")) }}
    {{- end }}
  {{- end }}
  {{- $mount := toString $this.requireMount }}
  {{- if and $this.requireMount (not $this.path) }}
    {{- include "hawser.mistake" (list $one.found "stores.%s.requireMount is for a store with a path" $one.name) }}
  {{- else if and (hasPrefix "/" $mount) (not (hasPrefix (print (clean $mount) "/") (print (clean $this.path) "/"))) }}
    {{- include "hawser.mistake" (list $one.found "stores.%s.requireMount is not its path or a directory above that" $one.name) }}
  {{- end }}
{{- end }}
