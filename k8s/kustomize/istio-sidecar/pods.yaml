# Written by k8s/render. Change it with a patch in an overlay.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: toolgate
      app.kubernetes.io/instance: "toolgate"
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
---
# Not a Deployment: each pod needs a volume of its own, and a rollout must not start a second pod
# beside one that has no shared store.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: toolgate
  namespace: "toolgate"
  labels:
    app.kubernetes.io/name: toolgate
    app.kubernetes.io/instance: "toolgate"
spec:
  # More than one needs `store` in the config.
  replicas: 1
  serviceName: toolgate-admin
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: toolgate
      app.kubernetes.io/instance: "toolgate"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: toolgate
        app.kubernetes.io/instance: "toolgate"
        sidecar.istio.io/inject: "true"
      annotations:
        # Of the settings that need a restart. The rest reload.
        checksum/startup: "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"
        # Otherwise a scrape would be checked, and refused.
        traffic.sidecar.istio.io/excludeInboundPorts: "9192"
    spec:
      serviceAccountName: toolgate
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: toolgate
              app.kubernetes.io/instance: "toolgate"
      # It pauses before it stops, since endpoints take a few seconds to drop the pod.
      containers:
        - image: files-server:1.0
          lifecycle:
            preStop:
              sleep:
                seconds: 5
          name: server
      initContainers:
        # Without Istio's proxy nothing asks toolgate, so the server must not start.
        - name: require-istio-proxy
          image: "toolgate:0.1.0"
          command:
            - sh
            - -c
            - 'test -n "$ISTIO_STATUS" || { echo "Istio has not injected its proxy into this pod" >&2; exit 1; }'
          env:
            - name: ISTIO_STATUS
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['sidecar.istio.io/status']"}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
        - name: toolgate
          image: "toolgate:0.1.0"
          restartPolicy: Always
          args:
            - serve
            - --config=/etc/toolgate/toolgate.yaml
          env:
            # Without a shared store, only the first pod starts.
            - name: TOOLGATE_REPLICA_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: admin, containerPort: 9192}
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
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 250m
              memory: 128Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # No subPath, which would never see a change.
            - {name: toolgate-config, mountPath: /etc/toolgate, readOnly: true}
            - {name: toolgate-state, mountPath: /var/lib/toolgate}
      volumes:
        - name: toolgate-config
          configMap:
            name: toolgate
  volumeClaimTemplates:
    - metadata: {name: toolgate-state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: "1Gi"
