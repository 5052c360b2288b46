caller: &owner {roles: [stoa.product_owner], tenant: acme, teams: [sales]}
tests:
  - {name: cleared, caller: {<<: *owner, claims: {clearance: confidential}}, tool: "acme:crm:export_customers", expect: allow}
  - {name: cleared higher, caller: {<<: *owner, claims: {clearance: restricted}}, tool: "acme:crm:export_customers", expect: allow}
  - {name: cleared lower, caller: {<<: *owner, claims: {clearance: internal}}, tool: "acme:crm:export_customers", expect: policy_denied}
  - {name: mistyped, caller: {<<: *owner, claims: {clearance: 9}}, tool: "acme:crm:export_customers", expect: policy_denied}
  - {name: no clearance, tool: "acme:crm:export_customers", expect: policy_denied, message: confidential}
  - {name: other tools need none, tool: "acme:crm:search_customers", expect: allow}
