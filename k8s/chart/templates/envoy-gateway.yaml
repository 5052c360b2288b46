{{- define "toolgate.backend" -}}
backendRefs:
  - {name: {{ include "toolgate.name" . }}, port: 9191}
backendSettings:
  # A followed event stream holds a request open. The default of 1024 would soon refuse calls.
  circuitBreaker: {maxParallelRequests: 1000000, maxPendingRequests: 1000000}
{{- end -}}

{{- if eq .Values.mesh "envoy-gateway" -}}
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: SecurityPolicy
{{ include "toolgate.metadata" (list . "") }}
spec:
  {{ include "toolgate.targetGateway" . }}
  extAuth:
    grpc: {{- include "toolgate.backend" . | nindent 6 }}
    bodyToExtAuth:
      maxRequestBytes: 4194304
      {{- if ne (toString .Values.packAsBytes) "false" }}
      packAsBytes: true
      {{- end }}
    timeout: 2s
    failOpen: false
    statusOnError: 503
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
{{ include "toolgate.metadata" (list . "") }}
spec:
  {{ include "toolgate.targetGateway" . }}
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
      {{- include "toolgate.backend" . | nindent 6 }}
{{- with include "toolgate.tlsSecretName" . }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
{{ include "toolgate.metadata" (list $ "") }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ include "toolgate.name" $ }}, sectionName: grpc}
  validation:
    hostname: {{ include "toolgate.serviceHost" $ }}
    caCertificateRefs:
      - {group: "", kind: Secret, name: {{ . | quote }}}
{{- end }}
{{- $owner := dict "gateway.envoyproxy.io/owning-gateway-name" .Values.gateway "gateway.envoyproxy.io/owning-gateway-namespace" .Release.Namespace }}
{{- $namespace := dict "kubernetes.io/metadata.name" .Values.networkPolicy.envoyGatewayNamespace }}
{{- include "toolgate.admitGateway" (list . (dict "podSelector" (dict "matchLabels" $owner) "namespaceSelector" (dict "matchLabels" $namespace))) }}
{{- end }}
