# Written by k8s/render. Change it with a patch in an overlay.
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
data:
  toolgate.yaml: |
    agents:
    - client_id: indexer
      tenant: acme
      tools:
      - acme:files:read_*
    catalog:
      apis:
      - name: files
        tenant: acme
        tools:
          read_file:
            effect: read
    issuers:
    - issuer: https://idp.example.com
    listen:
      admin: 0.0.0.0:9192
      drain_delay: 5s
      ext_authz: 0.0.0.0:9191
      ext_authz_tls:
        cert: /etc/toolgate-tls/tls.crt
        key: /etc/toolgate-tls/tls.key
    policy:
      rego:
      - main.rego
    servers:
    - api: acme:files
      url: https://files.example.com/mcp
    state_dir: /var/lib/toolgate
  main.rego: |
    package toolgate

    default allow := true
