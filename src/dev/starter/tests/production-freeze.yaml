caller: {roles: [stoa.product_owner], tenant: acme, teams: [sales], scopes: ["stoa:catalog:write"]}
tests:
  - name: a deployment during the freeze
    tool: stoa_deploy_api
    arguments: &to_production {api_id: crm, environment: prod}
    time: &frozen "2026-12-21T00:00:00Z"
    expect: policy_denied
    message: frozen until
  - {name: just before it, tool: stoa_deploy_api, arguments: *to_production, time: "2026-12-20T23:59:59Z", expect: allow}
  - {name: just after it, tool: stoa_deploy_api, arguments: *to_production, time: "2027-01-04T00:00:00Z", expect: allow}
  - {name: to staging, tool: stoa_deploy_api, arguments: {api_id: crm, environment: staging}, time: *frozen, expect: allow}
  - {name: to no named environment, tool: stoa_deploy_api, arguments: {api_id: crm}, time: *frozen, expect: policy_denied}
  - {name: a read, tool: "acme:crm:search_customers", time: *frozen, expect: allow}
