stores:
  limited:
    backend: local
    path: /var/lib/hawser/image
    storageClass: {parameters: {iopsLimit: "40", bandwidthLimitInKbps: "2048"}}
