# Values for the cluster with guests. Each file beside this one adds a backend; scripts/guests.sh starts the servers.
sidecars: {attacher: "localhost/attacher:dev"}
snapshots: {enabled: true}
stores: {local: null}
node:
  nodeSelector: {emulated: "true"}
controller:
  nodeSelector: {emulated: "false"}
