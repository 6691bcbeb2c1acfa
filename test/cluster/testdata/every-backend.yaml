# A store of each kind, with every switch on. Nothing listens at these addresses.
cluster: prod
kubeletDir: /var/snap/microk8s/common/var/lib/kubelet/
seLinuxMount: true
image:
  repository: registry.example:5000/hawser
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullSecrets: [pull]
stores:
  disk:
    backend: local
    path: /mnt/disk 1
    nodes: [db-*, node1]
    requireMount: true
    reserve: 10%
    storageClass:
      default: true
      reclaimPolicy: Retain
      mountOptions: [noatime, 'context="system_u:object_r:container_file_t:s0:c1,c2",commit=30']
      parameters: {Layout: " Image", encrypted: yes}
      annotations: {example.com/tier: gold}
      allowedTopologies: [{matchLabelExpressions: [{key: local.csi.hawser.io/node, values: [node1]}]}]
  thin: {backend: local, volumeGroup: vg0, thinPool: pool}
  shares: {backend: nfs, server: nas.example, path: /export/k8s}
  luns: {backend: iscsi, portals: [192.0.2.2], iqn: "iqn.2003-01.com.example:luns"}
  san:
    backend: iscsi
    portals: [192.0.2.1, "[2001:db8::1]:3260"]
    iqn: iqn.2003-01.com.example:san
    targetd: {url: "https://san.example:18700", pool: vg0/thin}
    secretName: targetd
  ceph: {backend: rbd, monitors: ["192.0.2.1:6789"], pool: rbd, user: admin, secretDir: /etc/hawser/secrets/ceph}
  flex:
    backend: scaleio
    gateway: https://gw.example
    system: s1
    protectionDomain: pd1
    storagePool: sp1
    secretName: flex
    storageClass: {parameters: {iopsLimit: 1000000}}
  px: {backend: portworx, endpoint: "http://portworx-api.kube-system:9021"}
  herd: {backend: flocker, endpoint: "https://control.example:4523", secretName: flocker}
keyServices:
  vault: {vault: {address: "https://vault.example:8200", key: hawser}, secretName: vault-token}
  by-role: {vault: {address: "https://vault.example:8200", key: hawser, role: hawser}}
static: {nfs: true, iscsi: true, localPaths: [/mnt/disks, /mnt/disks/, /dev]}
snapshots: {enabled: true}
failover: {enabled: true, after: 1m30s}
groupSnapshots: {enabled: true}
changedBlockTracking: {enabled: true, tlsSecretName: cbt, caCert: "-----BEGIN CERTIFICATE-----"}
volumeAttributesClasses: {enabled: true, classes: {fast: {iopsLimit: 5000}}}
volumeHealth: {enabled: true}
sidecars: {healthMonitor: registry.example/health-monitor:v1}
monitoring: {podMonitor: true, alerts: true, dashboard: true, labels: {release: prometheus}}
node: {podLabels: {team: storage}}
controller: {secretNamespaces: [default, kube-public], stateClaimName: hawser-state}
