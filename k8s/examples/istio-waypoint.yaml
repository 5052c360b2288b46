# For a waypoint that only the guarded services use.
mesh: istio-waypoint
gateway: mcp
waypoint:
  serverPodLabels: {app.kubernetes.io/name: files-server}
