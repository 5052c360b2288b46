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
        - podSelector:
            matchLabels:
              gateway.networking.k8s.io/gateway-name: mcp
      ports: [{port: 9191}]
---
# Nothing reads this. Add its entry to Istio's meshConfig; until then, Istio refuses every request.
apiVersion: v1
kind: ConfigMap
metadata:
  name: toolgate-provider
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
data:
  mesh: |
    extensionProviders:
      - name: toolgate-toolgate
        envoyExtAuthzGrpc:
          service: toolgate/toolgate.toolgate.svc.cluster.local
          port: 9191
          timeout: 2s
          failOpen: false
          statusOnError: "503"
          includeRequestBodyInCheck:
            maxRequestBytes: 4194304
            allowPartialMessage: false
            packAsBytes: true
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: "mcp"}
  action: CUSTOM
  provider:
    name: toolgate-toolgate
  # A request that matched no rule would never be checked.
  rules: [{}]
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  host: toolgate.toolgate.svc.cluster.local
  exportTo: [.]
  trafficPolicy:
    portLevelSettings:
      - port: {number: 9191}
        tls:
          mode: SIMPLE
          # In this mode the proxy is given only the Secret's `ca.crt`.
          credentialName: "toolgate-tls"
          sni: toolgate.toolgate.svc.cluster.local
          subjectAltNames: [toolgate.toolgate.svc.cluster.local]
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: "mcp"}
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.ext_authz}
      patch:
        operation: MERGE
        value:
          name: envoy.filters.http.ext_authz
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
            encode_raw_headers: true
            validate_mutations: true
            include_peer_certificate: true
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.ext_authz}
      patch:
        operation: INSERT_AFTER
        value:
          # No matcher: Istio's list of Envoy extensions lacks the one that reads metadata.
          name: toolgate.answers
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
            grpc_service:
              envoy_grpc:
                cluster_name: outbound|9191||toolgate.toolgate.svc.cluster.local
                authority: toolgate.toolgate.svc.cluster.local
            failure_mode_allow: false
            status_on_error: {code: ServiceUnavailable}
            message_timeout: 2s
            route_cache_action: RETAIN
            processing_mode:
              request_header_mode: SEND
              response_header_mode: SEND
              response_body_mode: FULL_DUPLEX_STREAMED
              response_trailer_mode: SEND
            metadata_options:
              forwarding_namespaces:
                untyped: [envoy.filters.http.ext_authz]
