{{- $sidecar := eq .Values.mode "sidecar" -}}
{{- $config := .Values.config -}}
{{- $listen := $config.listen | default dict -}}
{{- $gateway := include "toolgate.usesGateway" . -}}
{{- if not (and $config.issuers $config.servers) -}}
  {{- fail "`config` needs `issuers` and `servers`; start from a file in k8s/examples" -}}
{{- end -}}
{{- if and (gt (int .Values.replicas) 1) (not $config.store) -}}
  {{- fail "several pods need a shared store, or a proof could be spent once on each; set `config.store`, or `replicas: 1`" -}}
{{- end -}}
{{- if and $sidecar (not .Values.workload.container.image) -}}
  {{- fail "`mode: sidecar` needs `workload.container`, with an `image`" -}}
{{- end -}}
{{- if and $sidecar $config.portal -}}
  {{- fail "a sidecar serves no portal; install a second release with `mode: shared` and the same store" -}}
{{- end -}}
{{- if and (not $sidecar) (eq .Values.mesh "istio-sidecar") -}}
  {{- fail "`mesh: istio-sidecar` needs `mode: sidecar`" -}}
{{- end -}}
{{- if and .Values.gatewayPodLabels (or .Values.gateway (ne .Values.mesh "istio-gateway")) -}}
  {{- fail "`gatewayPodLabels` is for `mesh: istio-gateway`, in place of `gateway`" -}}
{{- end -}}
{{- if and $gateway (or $sidecar (not (or .Values.gateway .Values.gatewayPodLabels))) -}}
  {{- fail (printf "`mesh: %s` needs `mode: shared`, and the Gateway's name in `gateway`" .Values.mesh) -}}
{{- end -}}
{{- if and (not $gateway) .Values.gateway -}}
  {{- fail "`gateway` is set, but nothing would be attached to it; set `mesh` too" -}}
{{- end -}}
{{- if and (eq .Values.mesh "istio-waypoint") (not (.Values.waypoint).serverPodLabels) -}}
  {{- fail "a caller can bypass a waypoint; set `waypoint.serverPodLabels`, so that your servers accept calls from it alone" -}}
{{- end -}}
{{- if and (eq .Values.mesh "none") (include "toolgate.tlsSecretName" .) (not (.Values.extAuthzTls).secretName) -}}
  {{- fail "checks hold tokens, and would cross the network unencrypted; set `extAuthzTls.secretName`, or `config.listen.ext_authz_allow_http: true` if the network encrypts them" -}}
{{- end -}}
{{- if and (.Values.extAuthzTls).secretName (not (include "toolgate.tlsSecretName" .)) -}}
  {{- fail "`extAuthzTls.secretName` needs `mode: shared`, and neither `ext_authz_tls` nor `ext_authz_allow_http` in `config.listen`" -}}
{{- end -}}
{{- if and (gt (len $config.servers) 1) (not (or .Values.server $config.routing (include "toolgate.proxies" .))) (ne .Values.mesh "none") -}}
  {{- fail "with several servers, pin one with `server`, or set `config.routing: host`" -}}
{{- end -}}
{{- if or $config.state_dir $listen.ext_authz $listen.admin $listen.proxy $listen.portal -}}
  {{- fail "the chart sets `state_dir` and the addresses under `listen`; remove them from `config`" -}}
{{- end -}}
