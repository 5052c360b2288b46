{{- if .Values.monitoring.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "toolgate.metadata" (list . "" .Values.monitoring.labels) }}
spec:
  # The rules and the dashboard go by job="toolgate".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "toolgate.labels" . | nindent 6 }}
  endpoints:
    - {port: admin, path: /metrics, interval: 30s}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "toolgate.metadata" (list . "" .Values.monitoring.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
{{ include "toolgate.metadata" (list . "-dashboard" (dict "grafana_dashboard" "1")) }}
data:
  toolgate.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
