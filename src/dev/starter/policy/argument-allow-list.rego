# Holds an argument to a list of values.
package toolgate

region_allow_list := {"tools": ["acme:crm:set_region"], "values": ["eu-west", "eu-north"]}

# Stated as what is acceptable, so that a missing or mistyped region is refused too.
region_is_listed if input.arguments.region in region_allow_list.values

deny contains sprintf("region must be one of %v", [concat(", ", region_allow_list.values)]) if {
	calls(region_allow_list.tools)
	not region_is_listed
}

deny contains "the operator must correct `region_allow_list` in the policy" if not region_allow_list_is_valid

region_allow_list_is_valid if {
	is_list_of_text(region_allow_list.tools)
	is_list_of_text(region_allow_list.values)
}
