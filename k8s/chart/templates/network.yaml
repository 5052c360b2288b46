{{- $shared := eq .Values.mode "shared" -}}
{{- $port := include "toolgate.proxies" . | empty | ternary (int .Values.workload.port) 8443 -}}
apiVersion: v1
kind: Service
{{ include "toolgate.metadata" (list . "" ($shared | ternary (dict "istio.io/use-waypoint" "none") dict)) }}
spec:
  selector: {{- include "toolgate.labels" . | nindent 4 }}
  ports:
    {{- if $shared }}
    - {name: grpc, port: 9191, appProtocol: grpc}
    {{- else if and .Values.config.tls (include "toolgate.proxies" .) }}
    - {name: https, port: 443, targetPort: {{ $port }}, appProtocol: https}
    {{- else }}
    - {name: http, port: 80, targetPort: {{ $port }}, appProtocol: http}
    {{- end }}
    {{- if .Values.config.portal }}
    - {name: portal, port: 9193, appProtocol: {{ .Values.config.tls | empty | ternary "http" "https" }}}
    {{- end }}
---
apiVersion: v1
kind: Service
{{ include "toolgate.metadata" (list . "-admin") }}
spec:
  clusterIP: None
  selector: {{- include "toolgate.labels" . | nindent 4 }}
  ports:
    - {name: admin, port: 9192, appProtocol: http}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "toolgate.metadata" (list $ "") }}
spec:
  podSelector:
    matchLabels: {{- include "toolgate.labels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if $shared }}
    {{- include "toolgate.admit" (list .envoys 9191) }}
    {{- else }}
    # Open to all, since every request on this port is checked.
    - ports: [{port: {{ $port }}}]
    {{- end }}
    {{- include "toolgate.admit" (list .metrics 9192) }}
    {{- if $.Values.config.portal }}{{ include "toolgate.admit" (list .portal 9193) }}{{ end }}
{{- end }}
{{- end }}
