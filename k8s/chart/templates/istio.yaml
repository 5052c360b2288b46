{{- if hasPrefix "istio-" .Values.mesh -}}
{{- $sidecar := eq .Values.mesh "istio-sidecar" -}}
{{- $name := include "toolgate.name" . -}}
{{- $namespace := .Release.Namespace -}}
{{- $provider := printf "%s-%s" $name $namespace -}}
{{- if gt (len $provider) 63 }}{{ fail "Istio takes 63 characters for the release's name and namespace together; shorten one" }}{{ end -}}
{{- $host := $sidecar | ternary (printf "%s.%s.local" $name $namespace) (include "toolgate.serviceHost" .) -}}
{{- /* Istio ignores `targetRefs` on a proxy that no Gateway API resource has deployed. */ -}}
{{- $selector := $sidecar | ternary (include "toolgate.labels" .) (.Values.gatewayPodLabels | empty | ternary "" (toYaml .Values.gatewayPodLabels)) -}}
# Nothing reads this. Add its entry to Istio's meshConfig; until then, Istio refuses every request.
apiVersion: v1
kind: ConfigMap
{{ include "toolgate.metadata" (list . "-provider") }}
data:
  mesh: |
    extensionProviders:
      - name: {{ $provider }}
        envoyExtAuthzGrpc:
          service: {{ $namespace }}/{{ $host }}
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
{{ include "toolgate.metadata" (list . "") }}
spec:
  {{- if $selector }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  {{- else }}
  {{ include "toolgate.targetGateway" . }}
  {{- end }}
  action: CUSTOM
  provider:
    name: {{ $provider }}
  # A request that matched no rule would never be checked.
  rules: [{}]
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
{{ include "toolgate.metadata" (list . "") }}
spec:
  {{- if $selector }}
  workloadSelector:
    labels: {{- $selector | nindent 6 }}
  {{- else }}
  {{ include "toolgate.targetGateway" . }}
  {{- end }}
  configPatches:
    {{- range list "MERGE" "INSERT_AFTER" }}
    - applyTo: HTTP_FILTER
      match:
        context: {{ eq $.Values.mesh "istio-gateway" | ternary "GATEWAY" "SIDECAR_INBOUND" }}
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: {name: envoy.filters.http.ext_authz}
      patch:
        operation: {{ . }}
        value:
          {{- if eq . "MERGE" }}
          name: envoy.filters.http.ext_authz
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
            encode_raw_headers: true
            validate_mutations: true
            {{- if eq $.Values.mesh "istio-gateway" }}
            include_peer_certificate: true
            {{- end }}
          {{- else }}
          # No matcher: Istio's list of Envoy extensions lacks the one that reads metadata.
          name: toolgate.answers
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
            grpc_service:
              envoy_grpc:
                cluster_name: outbound|9191||{{ $host }}
                authority: {{ $host }}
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
          {{- end }}
    {{- end }}
{{- if $sidecar }}
---
# Gives the pod's own loopback a name for the provider to use.
apiVersion: networking.istio.io/v1
kind: ServiceEntry
{{ include "toolgate.metadata" (list . "") }}
spec:
  hosts: [{{ $host }}]
  exportTo: [.]
  endpoints: [{address: 127.0.0.1}]
  ports: [{name: grpc, number: 9191, protocol: GRPC}]
  resolution: STATIC
{{- else }}
{{- include "toolgate.admitGateway" (list . (dict "podSelector" (dict "matchLabels" (include "toolgate.gatewayPodLabels" . | fromJson)))) }}
{{- end }}
{{- with include "toolgate.tlsSecretName" . }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "toolgate.metadata" (list $ "") }}
spec:
  host: {{ $host }}
  exportTo: [.]
  trafficPolicy:
    portLevelSettings:
      - port: {number: 9191}
        tls:
          mode: SIMPLE
          # In this mode the proxy is given only the Secret's `ca.crt`.
          credentialName: {{ . | quote }}
          sni: {{ $host }}
          subjectAltNames: [{{ $host }}]
{{- end }}
{{- if eq .Values.mesh "istio-waypoint" }}
---
# An ingress gateway, a sidecar or a call to a pod's address can bypass the waypoint.
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
{{ include "toolgate.metadata" (list . "-waypoint-only") }}
spec:
  selector:
    matchLabels: {{- toYaml (.Values.waypoint).serverPodLabels | nindent 6 }}
  action: DENY
  rules:
    - from:
        - source:
            notPrincipals: [{{ printf "*/ns/%s/sa/%s" $namespace .Values.gateway | quote }}]
      {{- with (.Values.waypoint).openPorts }}
      to:
        - operation:
            notPorts: {{ toStrings . | toJson }}
      {{- end }}
{{- end }}
{{- end }}
