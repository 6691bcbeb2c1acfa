stores:
  flocker:
    backend: flocker
    endpoint: https://10.0.0.254:4523
    secretName: flocker
    eraFile: /flocker/boot_id # the native nodes share the kernel's
node:
  nodeSelector: {emulated: "false"}
