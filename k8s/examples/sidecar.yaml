# toolgate as the proxy in front of your server, in one pod. Have the server listen on 127.0.0.1.
mode: sidecar
workload:
  port: 3000
  container:
    image: files-server:1.0
