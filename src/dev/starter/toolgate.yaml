# yaml-language-server: $schema=toolgate.schema.json
#
# Paths are relative to this file. Changes outside `listen` take effect while toolgate serves.
# Check them with `toolgate validate` and `toolgate test`.

listen:
  ext_authz: 127.0.0.1:9191 # Envoy asks here
  admin: 127.0.0.1:9192 # /healthz, /readyz, /metrics
  # proxy: 127.0.0.1:8080 # without Envoy, clients call here
  # portal: 127.0.0.1:9193 # people approve calls here; see the end of this file

issuers:
  # For development only: `toolgate token` signs with dev/issuer.key.
  # In production, replace this entry with your own, such as `- issuer: https://idp.example.com`.
  - issuer: https://dev.toolgate.invalid
    jwks_file: dev/jwks.json

servers:
  # The URL that clients call. Tokens must have it as their audience.
  - url: http://localhost:8080/mcp
    upstream: http://127.0.0.1:3000 # where the proxy sends its calls; Envoy has its own setting
    public: ["GET /healthz"]
    # api: acme:crm     # for an ordinary MCP server, whose tools have plain names
    # separator: "__"   # for clients that refuse colons in tool names

# A tool exists only if it is listed.
catalog:
  include: [apis] # more APIs; `toolgate import` writes such files
  apis:
    - tenant: acme
      name: crm
      team: sales
      tools: # effect: read | write | destructive
        search_customers: {effect: read}
        export_customers: {effect: read}
        send_email: {effect: write}
        set_region: {effect: write}
        delete_customer: {effect: destructive}
    - tenant: beta
      name: hr
      tools:
        list_salaries: {effect: read}

# An agent may call only what is listed here, with a bound token that lives 10 minutes at most.
agents:
  - client_id: support-bot
    tenant: acme
    tools: ["acme:crm:search_*", "acme:billing:refund", stoa_list_tools]
    # approvers: [alice] # who may say yes to its destructive calls

# People with the role stoa.consumer may call the APIs that they subscribe to.
subscriptions:
  - {id: sub-1, team: support, api: "acme:crm", effects: [read]}

policy:
  rego: [policy]

audit:
  file: audit.jsonl

# Where people approve calls. Without `sign_in`, they answer with `toolgate approvals`.
# portal:
#   url: http://127.0.0.1:9193
#   sign_in: [{client_id: toolgate-portal}] # its redirect URI is the `url` with /callback
