{{- $sidecar := eq .Values.mode "sidecar" -}}
# Not a Deployment: each pod needs a volume of its own, and a rollout must not start a second pod
# beside one that has no shared store.
apiVersion: apps/v1
kind: StatefulSet
{{ include "toolgate.metadata" (list . "") }}
spec:
  # More than one needs `store` in the config.
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "toolgate.name" . }}-admin
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "toolgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "toolgate.labels" . | nindent 8 }}
        {{- if eq .Values.mesh "istio-sidecar" }}
        sidecar.istio.io/inject: "true"
        {{- else if not $sidecar }}
        # In the mesh, a policy that asks toolgate could apply to toolgate itself.
        sidecar.istio.io/inject: "false"
        istio.io/dataplane-mode: none
        {{- end }}
      annotations:
        # Of the settings that need a restart. The rest reload.
        checksum/startup: {{ pick .Values.config "listen" "store" "audit" "proof_capacity" "memory_limit_mib" "tls" | toJson | sha256sum | quote }}
        {{- if eq .Values.mesh "istio-sidecar" }}
        # Otherwise a scrape would be checked, and refused.
        traffic.sidecar.istio.io/excludeInboundPorts: "9192"
        {{- end }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "toolgate.name" . }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "toolgate.gracePeriodSeconds" . }}
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "toolgate.labels" . | nindent 14 }}
      {{- if $sidecar }}
      {{- $pause := dict "preStop" (dict "sleep" (dict "seconds" 5)) }}
      {{- $defaults := dict "name" "server" "lifecycle" (.Values.workload.container.lifecycle | default $pause) }}
      # It pauses before it stops, since endpoints take a few seconds to drop the pod.
      containers:
        - {{ merge (deepCopy .Values.workload.container) $defaults | toYaml | indent 10 | trim }}
      initContainers:
        {{- if eq .Values.mesh "istio-sidecar" }}
        # Without Istio's proxy nothing asks toolgate, so the server must not start.
        - name: require-istio-proxy
          image: {{ include "toolgate.image" . }}
          command:
            - sh
            - -c
            - 'test -n "$ISTIO_STATUS" || { echo "Istio has not injected its proxy into this pod" >&2; exit 1; }'
          env:
            - name: ISTIO_STATUS
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['sidecar.istio.io/status']"}
          resources: {{- include "toolgate.smallResources" . | nindent 12 }}
          securityContext: {{- include "toolgate.securityContext" . | nindent 12 }}
        {{- end }}
      {{- else }}
      containers:
      {{- end }}
        - name: toolgate
          image: {{ include "toolgate.image" . }}
          {{- if $sidecar }}
          restartPolicy: Always
          {{- end }}
          args:
            - serve
            - --config=/etc/toolgate/toolgate.yaml
            {{- with .Values.server }}
            - {{ print "--server=" . | quote }}
            {{- end }}
          env:
            # Without a shared store, only the first pod starts.
            - name: TOOLGATE_REPLICA_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: admin, containerPort: 9192}
            {{- if not $sidecar }}
            - {name: grpc, containerPort: 9191}
            {{- end }}
            {{- if .Values.config.portal }}
            - {name: portal, containerPort: 9193}
            {{- end }}
            {{- if include "toolgate.proxies" . }}
            - {name: proxy, containerPort: 8443}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 3
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "toolgate.securityContext" . | nindent 12 }}
          volumeMounts:
            # No subPath, which would never see a change.
            - {name: toolgate-config, mountPath: /etc/toolgate, readOnly: true}
            - {name: toolgate-state, mountPath: /var/lib/toolgate}
            {{- if include "toolgate.tlsSecretName" . }}
            - {name: toolgate-tls, mountPath: /etc/toolgate-tls, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: toolgate-config
          configMap:
            name: {{ include "toolgate.name" . }}
        {{- with include "toolgate.tlsSecretName" . }}
        - name: toolgate-tls
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata: {name: toolgate-state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.state.size | quote }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "toolgate.metadata" (list . "") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "toolgate.metadata" (list . "") }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "toolgate.labels" . | nindent 6 }}
