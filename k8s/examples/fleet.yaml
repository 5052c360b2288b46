# Three pods on one Valkey, with the portal and monitoring. Add it to any of the shared examples.
replicas: 3
config:
  # A rediss:// URL.
  store: ${STORE_URL}
  portal: {url: "https://gate.example.com"}
env:
  - name: STORE_URL
    valueFrom:
      secretKeyRef: {name: valkey, key: url}
networkPolicy:
  portal:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress}
monitoring:
  enabled: true
