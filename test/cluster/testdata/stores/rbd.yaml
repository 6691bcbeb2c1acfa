stores:
  rbd: {backend: rbd, monitors: [192.0.2.1], namespace: plain, user: hawser, secretName: rbd}
