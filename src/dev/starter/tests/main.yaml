# `toolgate test` runs every table in this folder. `expect` is allow, deny, or a reason code.
caller: {client: support-bot, roles: [stoa.agent], tenant: acme}
tests:
  - name: the agent searches customers
    tool: acme:crm:search_customers
    arguments: {query: Ada}
    expect: allow
  - name: the agent cannot export them
    tool: acme:crm:export_customers
    expect: not_whitelisted
  - name: another tenant's tool looks unknown
    tool: beta:hr:list_salaries
    expect: tool_unknown
  - name: the agent needs a bound token
    caller: {client: support-bot, roles: [stoa.agent], tenant: acme, binding: none}
    tool: acme:crm:search_customers
    expect: token_unbound
  - name: support staff read the CRM
    caller: {roles: [stoa.consumer], tenant: acme, teams: [support]}
    tool: acme:crm:search_customers
    expect: allow
  - name: but do not write to it
    caller: {roles: [stoa.consumer], tenant: acme, teams: [support]}
    tool: acme:crm:send_email
    expect: subscription_missing
