{{- if and (include "toolgate.tlsSecretName" .) (not (.Values.extAuthzTls).secretName) -}}
{{- $name := include "toolgate.tlsSecretName" . -}}
{{- /* An upgrade keeps the certificate, since the gateway and toolgate would not switch at once. */ -}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data -}}
{{- if not $data -}}
  {{- $host := include "toolgate.serviceHost" . -}}
  {{- $authority := genCA (print $name "-ca") 3650 -}}
  {{- $leaf := genSignedCert $name nil (list $host) 3650 $authority -}}
  {{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $leaf.Cert) "tls.key" (b64enc $leaf.Key) -}}
{{- end -}}
apiVersion: v1
kind: Secret
{{ include "toolgate.metadata" (list . "-tls") }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
