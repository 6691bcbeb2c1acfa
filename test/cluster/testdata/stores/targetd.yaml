stores:
  targetd:
    backend: iscsi
    portals: [192.0.2.13]
    iqn: iqn.2003-01.test.lab:targetd
    targetd: {url: "http://192.0.2.1:18700", pool: vg0/thin}
    secretName: targetd
