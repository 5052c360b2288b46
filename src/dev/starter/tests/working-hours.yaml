caller: {roles: [stoa.product_owner], tenant: acme, teams: [sales]}
tests:
  - {name: at nine in winter, tool: "acme:crm:send_email", arguments: {to: ada@example.com}, time: "2027-01-05T08:00:00Z", expect: allow}
  - {name: just before, tool: "acme:crm:send_email", arguments: {to: ada@example.com}, time: "2027-01-05T07:59:59Z", expect: policy_denied, message: working days}
  - {name: at nine in summer, tool: "acme:crm:send_email", arguments: {to: ada@example.com}, time: "2027-07-06T07:00:00Z", expect: allow}
  - {name: at six in summer, tool: "acme:crm:send_email", arguments: {to: ada@example.com}, time: "2027-07-06T16:00:00Z", expect: policy_denied}
  - {name: on a Saturday, tool: "acme:crm:send_email", arguments: {to: ada@example.com}, time: "2027-01-09T10:00:00Z", expect: policy_denied}
  - {name: other tools at night, tool: "acme:crm:search_customers", time: "2027-01-09T02:00:00Z", expect: allow}
