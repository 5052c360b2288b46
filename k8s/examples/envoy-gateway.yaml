# For a Gateway of Envoy Gateway.
mesh: envoy-gateway
gateway: mcp
