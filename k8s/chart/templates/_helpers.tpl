{{- define "toolgate.name" -}}
{{- $name := contains "toolgate" .Release.Name | ternary .Release.Name (print .Release.Name "-toolgate") -}}
{{- $name | trunc 45 | trimSuffix "-" -}}
{{- end -}}

{{- define "toolgate.labels" -}}
app.kubernetes.io/name: toolgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* Takes the root, a suffix for the name, and optionally more labels. */}}
{{- define "toolgate.metadata" -}}
{{- $root := first . -}}
metadata:
  name: {{ include "toolgate.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "toolgate.labels" $root | nindent 4 }}
    {{- range slice . 2 }}
    {{- with . }}{{ toYaml . | nindent 4 }}{{ end }}
    {{- end }}
{{- end -}}

{{/* "true" where clients reach toolgate's own proxy. */}}
{{- define "toolgate.proxies" -}}
{{- if and (eq .Values.mode "sidecar") (eq .Values.mesh "none") }}true{{ end -}}
{{- end -}}

{{/* "true" where a gateway or a waypoint asks toolgate. */}}
{{- define "toolgate.usesGateway" -}}
{{- if has .Values.mesh (list "istio-gateway" "istio-waypoint" "envoy-gateway") }}true{{ end -}}
{{- end -}}

{{- define "toolgate.serviceHost" -}}
{{ include "toolgate.name" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* The Secret that encrypts port 9191. Empty on loopback, and where `config.listen` decides. */}}
{{- define "toolgate.tlsSecretName" -}}
{{- $listen := .Values.config.listen | default dict -}}
{{- if and (eq .Values.mode "shared") (not $listen.ext_authz_tls) (not $listen.ext_authz_allow_http) -}}
  {{- (.Values.extAuthzTls).secretName | default (print (include "toolgate.name" .) "-tls") -}}
{{- end -}}
{{- end -}}

{{/* As JSON. */}}
{{- define "toolgate.gatewayPodLabels" -}}
{{- .Values.gatewayPodLabels | default (dict "gateway.networking.k8s.io/gateway-name" .Values.gateway) | toJson -}}
{{- end -}}

{{- define "toolgate.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end -}}

{{- define "toolgate.securityContext" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end -}}

{{/* For a container that runs one command. */}}
{{- define "toolgate.smallResources" -}}
requests: {cpu: 10m, memory: 16Mi}
limits: {memory: 128Mi}
{{- end -}}

{{/* Covers `drain_delay` and `drain_timeout`, with 15 s for a preStop pause and the exit. */}}
{{- define "toolgate.gracePeriodSeconds" -}}
{{- $listen := .Values.config.listen | default dict -}}
{{- $millis := 15999 -}}
{{- range list ($listen.drain_delay | default "5s") ($listen.drain_timeout | default "25s") -}}
  {{- $unit := get (dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000) (regexReplaceAll "^[0-9]+ *" (toString .) "") -}}
  {{- if not $unit }}{{ fail "write `drain_delay` and `drain_timeout` in `config.listen` like `30s` or `2m`" }}{{ end -}}
  {{- $millis = add $millis (mul $unit (regexFind "^[0-9]+" (toString .) | atoi)) -}}
{{- end -}}
{{- div $millis 1000 -}}
{{- end -}}

{{- define "toolgate.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- $bind := .Values.bindAddress -}}
{{- $listen := dict "admin" (print $bind ":9192") "ext_authz" "127.0.0.1:9191" -}}
{{- if eq .Values.mode "shared" }}{{ $_ := set $listen "ext_authz" (print $bind ":9191") }}{{ end -}}
{{- if include "toolgate.tlsSecretName" . -}}
  {{- $_ := set $listen "ext_authz_tls" (dict "cert" "/etc/toolgate-tls/tls.crt" "key" "/etc/toolgate-tls/tls.key") -}}
{{- end -}}
{{- if $config.portal }}{{ $_ := set $listen "portal" (print $bind ":9193") }}{{ end -}}
{{- if include "toolgate.proxies" . -}}
  {{- $_ := set $listen "proxy" (print $bind ":8443") -}}
  {{- range $config.servers -}}
    {{- $_ := set . "upstream" (.upstream | default (print "http://127.0.0.1:" (int $.Values.workload.port))) -}}
  {{- end -}}
{{- end -}}
{{- $listen = merge $listen ($config.listen | default dict) -}}
{{- /* Endpoints take a few seconds to drop a pod that is stopping. A sidecar stops after that. */ -}}
{{- if eq .Values.mode "shared" }}{{ $listen = merge $listen (dict "drain_delay" "5s") }}{{ end -}}
{{- $_ := set $config "listen" $listen -}}
{{- $_ := set $config "state_dir" "/var/lib/toolgate" -}}
{{- toYaml $config -}}
{{- end -}}

{{/* Takes a list of peers and a port. A rule without peers would admit everyone. */}}
{{- define "toolgate.admit" -}}
{{- with first . }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: {{ last $ }}}]
{{- end }}
{{- end -}}

{{/* Takes the root and a peer: lets a gateway's pods ask for checks. */}}
{{- define "toolgate.admitGateway" -}}
{{- $root := first . -}}
{{- if $root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "toolgate.metadata" (list $root "-gateway") }}
spec:
  podSelector:
    matchLabels: {{- include "toolgate.labels" $root | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- include "toolgate.admit" (list (rest .) 9191) }}
{{- end }}
{{- end -}}

{{- define "toolgate.targetGateway" -}}
targetRefs:
    - {group: gateway.networking.k8s.io, kind: Gateway, name: {{ .Values.gateway | quote }}}
{{- end -}}
