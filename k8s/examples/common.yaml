# One MCP server and one agent. Use this file together with one of the others.
config:
  issuers:
    - issuer: https://idp.example.com
  servers:
    - {url: "https://files.example.com/mcp", api: "acme:files"}
  catalog:
    apis:
      - {tenant: acme, name: files, tools: {read_file: {effect: read}}}
  agents:
    - {client_id: indexer, tenant: acme, tools: ["acme:files:read_*"]}
  policy:
    rego: [main.rego]
files:
  main.rego: |
    package toolgate

    default allow := true
