caller: {roles: [stoa.product_owner], tenant: acme, teams: [finance]}
tests:
  - {name: at the limit, tool: "acme:billing:refund", arguments: {amount: 500}, expect: allow}
  - {name: over it, tool: "acme:billing:refund", arguments: {amount: 500.01}, expect: policy_denied, message: "0 to 500"}
  - {name: negative, tool: "acme:billing:refund", arguments: {amount: -1}, expect: policy_denied}
  - {name: missing, tool: "acme:billing:refund", expect: policy_denied}
  - {name: as text, tool: "acme:billing:refund", arguments: {amount: "5"}, expect: deny}
  - {name: in another case, tool: "acme:billing:refund", arguments: {amount: 5, Amount: 900}, expect: argument_ambiguous}
