# Written by k8s/render. Change it with a patch in an overlay.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: toolgate-gateway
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
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: envoy-gateway-system
          podSelector:
            matchLabels:
              gateway.envoyproxy.io/owning-gateway-name: mcp
              gateway.envoyproxy.io/owning-gateway-namespace: toolgate
      ports: [{port: 9191}]
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  targetRefs:
    - {group: "", kind: Service, name: toolgate, sectionName: grpc}
  validation:
    hostname: toolgate.toolgate.svc.cluster.local
    caCertificateRefs:
      - {group: "", kind: Secret, name: "toolgate-tls"}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: "mcp"}
  extProc:
    - messageTimeout: 2s
      failOpen: false
      statusOnError: 503
      processingMode:
        # Sends the request's headers, at which toolgate denies a call that ext_authz has not checked.
        request: {}
        response: {body: FullDuplexStreamed}
      metadata:
        accessibleNamespaces: [envoy.filters.http.ext_authz]
      backendRefs:
        - {name: toolgate, port: 9191}
      backendSettings:
        # A followed event stream holds a request open. The default of 1024 would soon refuse calls.
        circuitBreaker: {maxParallelRequests: 1000000, maxPendingRequests: 1000000}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: "mcp"}
  extAuth:
    grpc:
      backendRefs:
        - {name: toolgate, port: 9191}
      backendSettings:
        # A followed event stream holds a request open. The default of 1024 would soon refuse calls.
        circuitBreaker: {maxParallelRequests: 1000000, maxPendingRequests: 1000000}
    bodyToExtAuth:
      maxRequestBytes: 4194304
      packAsBytes: true
    timeout: 2s
    failOpen: false
    statusOnError: 503
