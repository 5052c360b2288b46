apiVersion: v2
name: toolgate
description: Decides whether an MCP tool call or a REST call may go ahead
type: application
version: 0.1.0
appVersion: "0.1.0"
# For sidecars that start before their workload and stop after it.
kubeVersion: ">=1.33.0-0"
