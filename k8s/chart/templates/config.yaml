apiVersion: v1
kind: ConfigMap
{{ include "toolgate.metadata" (list . "") }}
data:
  toolgate.yaml: |
    {{- include "toolgate.config" . | nindent 4 }}
  {{- with .Values.files }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
