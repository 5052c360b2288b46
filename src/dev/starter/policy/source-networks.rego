# Allows some tools only from listed networks. Set `trusted_hops`: 0 if no load balancer stands before the gate.
package toolgate

source_networks := {"tools": ["acme:billing:list_invoices"], "networks": ["192.0.2.0/24", "2001:db8::/32"]}

is_from_listed_network if {
	some network in source_networks.networks
	net.cidr_contains(network, input.request.source_ip)
}

deny contains "not allowed from this network" if {
	calls(source_networks.tools)
	not is_from_listed_network
}

deny contains "the operator must correct `source_networks` in the policy" if not source_networks_is_valid

source_networks_is_valid if {
	is_list_of_text(source_networks.tools)
	every network in source_networks.networks {
		net.cidr_is_valid(network)
	}
}
