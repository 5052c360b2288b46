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
        # In the mesh, a policy that asks toolgate could apply to toolgate itself.
        sidecar.istio.io/inject: "false"
        istio.io/dataplane-mode: none
      annotations:
        # Of the settings that need a restart. The rest reload.
        checksum/startup: "44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"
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
      containers:
        - name: toolgate
          image: "toolgate:0.1.0"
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
            - {name: grpc, containerPort: 9191}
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
            - {name: toolgate-tls, mountPath: /etc/toolgate-tls, readOnly: true}
      volumes:
        - name: toolgate-config
          configMap:
            name: toolgate
        - name: toolgate-tls
          secret: {secretName: "toolgate-tls"}
  volumeClaimTemplates:
    - metadata: {name: toolgate-state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: "1Gi"
