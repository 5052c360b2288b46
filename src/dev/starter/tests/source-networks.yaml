caller: {roles: [stoa.product_owner], tenant: acme, teams: [finance]}
tests:
  - {name: from the office, tool: "acme:billing:list_invoices", source_ip: 192.0.2.255, expect: allow}
  - {name: from it over IPv6, tool: "acme:billing:list_invoices", source_ip: "2001:db8::7", expect: allow}
  - {name: from next door, tool: "acme:billing:list_invoices", source_ip: 192.0.3.0, expect: policy_denied, message: network}
  - {name: other tools from anywhere, tool: stoa_list_tools, source_ip: 198.51.100.1, expect: allow}
