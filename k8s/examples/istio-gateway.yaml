# For an Istio ingress Gateway.
mesh: istio-gateway
gateway: mcp
