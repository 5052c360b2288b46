# Written by k8s/render. Change it with a patch in an overlay.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: toolgate
      app.kubernetes.io/instance: "toolgate"
  policyTypes: [Ingress]
  ingress:
    # Open to all, since every request on this port is checked.
    - ports: [{port: 8443}]
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports: [{port: 9192}]
---
apiVersion: v1
kind: Service
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  selector:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
  ports:
    - {name: http, port: 80, targetPort: 8443, appProtocol: http}
---
apiVersion: v1
kind: Service
metadata:
  name: toolgate-admin
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
  ports:
    - {name: admin, port: 9192, appProtocol: http}
