caller: {roles: [stoa.product_owner], tenant: acme, teams: [sales]}
tests:
  - {name: a listed value, tool: "acme:crm:set_region", arguments: {region: eu-west}, expect: allow}
  - {name: another value, tool: "acme:crm:set_region", arguments: {region: us-east}, expect: policy_denied, message: eu-west}
  - {name: missing, tool: "acme:crm:set_region", expect: policy_denied}
  - {name: in a list, tool: "acme:crm:set_region", arguments: {region: [eu-west]}, expect: policy_denied}
  - {name: in another case, tool: "acme:crm:set_region", arguments: {region: eu-west, Region: us-east}, expect: argument_ambiguous}
