# shared: toolgate in pods of its own, which Envoy reaches through a Service.
# sidecar: toolgate beside your server, which is given as `workload`.
mode: shared

# Who asks toolgate: none, istio-sidecar, istio-gateway, istio-waypoint or envoy-gateway.
# With none, a shared toolgate serves an Envoy of your own, and a sidecar is itself the proxy.
mesh: none

# The Gateway, in this namespace, for istio-gateway, istio-waypoint and envoy-gateway.
# Every request through it is checked.
gateway: ""

# In place of `gateway`, for an Istio gateway that is not a Gateway API resource: its pods' labels,
# such as {istio: ingressgateway}.
gatewayPodLabels: {}

# For istio-waypoint.
waypoint:
  # The labels of your servers' pods, in this namespace. They then accept calls from the waypoint alone.
  serverPodLabels: {}
  # Their ports that anyone may still reach, such as that of metrics.
  openPorts: []

# For envoy-gateway: sends toolgate the body's exact bytes. Set it to false before Envoy Gateway 1.10.
packAsBytes: true

# Fails the install if the cluster's gateway would not ask toolgate.
verifyAttachment: true

# Encrypts checks in shared mode. `config.listen.ext_authz_allow_http: true` turns this off.
extAuthzTls:
  # A Secret with tls.crt, tls.key and ca.crt, for the Service's full DNS name.
  # Required with `mesh: none`. Otherwise the chart generates one if this is empty.
  secretName: ""

# `helm test` calls each server's URL without a token.
test:
  # Connect here instead, such as http://mcp-istio. A sidecar without TLS defaults to its own Service.
  via: ""
  # More flags of `toolgate call`, such as --ca=/certs/ca.crt, and volumes for their files.
  args: []
  volumes: []
  volumeMounts: []

# More than one needs `config.store`.
replicas: 1

# toolgate.yaml. The chart sets `state_dir` and the addresses under `listen`.
config: {}

# More files beside it, by name: policies, key sets, contracts.
files: {}

# Pins every check to this one of the config's servers.
server: ""

# For sidecar mode: your server's container, and the port that it listens on.
workload:
  container: {}
  port: 3000

# There is no published image. Build one from the Dockerfile.
image:
  repository: toolgate
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

# For toolgate's container. The config reads a variable as ${NAME}; keep passwords in a Secret.
env: []
volumeMounts: []
resources:
  requests: {cpu: 250m, memory: 128Mi}
  limits: {memory: 1Gi}

# For the pod.
volumes: []
podAnnotations: {}
nodeSelector: {}
tolerations: []

# Each pod's own volume for `state_dir`.
state:
  size: 1Gi
  storageClass: ""

# "[::]" on a cluster with only IPv6.
bindAddress: 0.0.0.0
clusterDomain: cluster.local

# Each list holds NetworkPolicy peers. An empty one admits nobody.
networkPolicy:
  enabled: true
  # Who may ask for checks, besides the pods of `gateway`.
  envoys: []
  portal: []
  metrics:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Where Envoy Gateway runs its proxies.
  envoyGatewayNamespace: envoy-gateway-system

# A ServiceMonitor and alert rules for the Prometheus Operator, and a dashboard for Grafana.
monitoring:
  enabled: false
  # Those that your Prometheus selects by.
  labels: {}
