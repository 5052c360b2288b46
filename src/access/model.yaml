# The platform's scopes and personas. `scopes` and `personas` in the config have the same form.
scopes:
  "stoa:platform:read": {}
  "stoa:platform:write": {tier: enterprise}
  "stoa:catalog:read": {tenant_wide: true}
  "stoa:catalog:write": {tier: enterprise}
  "stoa:subscriptions:read": {}
  "stoa:subscriptions:write": {}
  "stoa:metrics:read": {per_caller: true}
  "stoa:logs:functional": {}
  "stoa:logs:technical": {tier: enterprise}
  "stoa:logs:full": {tier: enterprise, includes: ["stoa:logs:functional", "stoa:logs:technical"]}
  "stoa:security:read": {tier: enterprise}
  "stoa:security:write": {tier: enterprise}

personas:
  stoa.admin:
    scopes: ["*"]
    admin: true
    core: all
    proxied: all
  stoa.product_owner:
    scopes: ["stoa:catalog:*", "stoa:subscriptions:*", "stoa:metrics:read", "stoa:logs:technical", "stoa:logs:functional"]
    core: team
    proxied: team
    registers_agents: true
  stoa.developer:
    scopes: ["stoa:catalog:read", "stoa:catalog:write", "stoa:metrics:read", "stoa:logs:technical"]
    core: team
    proxied: team
    environments: [dev, staging]
  stoa.consumer:
    scopes: ["stoa:catalog:read", "stoa:subscriptions:*", "stoa:metrics:read"]
    core: subscribed
    proxied: subscribed
  stoa.security:
    scopes: ["stoa:security:*", "stoa:logs:full", "stoa:metrics:read", "stoa:catalog:read"]
    core: all
    proxied: none
    approve_changes: true
    revokes: true
