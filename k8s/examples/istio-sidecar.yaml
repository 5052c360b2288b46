# toolgate in your server's pod, asked by Istio's sidecar.
mode: sidecar
mesh: istio-sidecar
workload:
  port: 3000
  container:
    image: files-server:1.0
