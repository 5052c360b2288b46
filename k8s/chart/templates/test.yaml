{{- $servers := list -}}
{{- range .Values.config.servers -}}
  {{- $isPinnedOut := and $.Values.server (ne (trimSuffix "/" $.Values.server) (trimSuffix "/" .url)) -}}
  {{- if not (or $isPinnedOut (eq (.mode | default "") "observe")) }}{{ $servers = append $servers . }}{{ end -}}
{{- end -}}
{{- $via := (.Values.test).via -}}
{{- if and (not $via) (eq .Values.mode "sidecar") (not .Values.config.tls) -}}
  {{- $via = print "http://" (include "toolgate.serviceHost" .) -}}
{{- end -}}
{{- if $servers -}}
# For `helm test`: toolgate itself must deny a call without a token to each server.
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "toolgate.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.nodeSelector }}
  nodeSelector: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with .Values.tolerations }}
  tolerations: {{- toYaml . | nindent 4 }}
  {{- end }}
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  containers:
    {{- range $index, $server := $servers }}
    {{- /* The kubelet expands $(NAME) where the config has ${NAME}. */}}
    {{- $url := regexReplaceAll "\\$\\{(\\w+)[^}]*\\}" $server.url "$$(${1})" }}
    - name: server-{{ $index }}
      image: {{ include "toolgate.image" $ }}
      command:
        - sh
        - -c
        - |
          response=$(toolgate call --json "$@")
          echo "$response"
          case $response in
            *'"reason":"token_missing"'*) ;;
            *) echo "expected toolgate to deny the call to $1 with token_missing" >&2; exit 1 ;;
          esac
        - test
      args:
        {{- if eq ($server.protocol | default "") "rest" }}
        - {{ print (trimSuffix "/" $url) "/toolgate-helm-test" | quote }}
        - --request=GET
        {{- else }}
        - {{ $url | quote }}
        {{- end }}
        {{- with $via }}
        - {{ print "--via=" . | quote }}
        {{- end }}
        {{- range ($.Values.test).args }}
        - {{ . | quote }}
        {{- end }}
      {{- if ne $url $server.url }}
      env: {{- toYaml $.Values.env | nindent 8 }}
      {{- end }}
      {{- with ($.Values.test).volumeMounts }}
      volumeMounts: {{- toYaml . | nindent 8 }}
      {{- end }}
      resources: {{- include "toolgate.smallResources" $ | nindent 8 }}
      securityContext: {{- include "toolgate.securityContext" $ | nindent 8 }}
    {{- end }}
  {{- with (.Values.test).volumes }}
  volumes: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
