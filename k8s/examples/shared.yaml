# One pod, for an Envoy of your own.
extAuthzTls:
  secretName: toolgate-tls
networkPolicy:
  envoys:
    - podSelector:
        matchLabels: {app.kubernetes.io/name: envoy}
