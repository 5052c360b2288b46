# Gives tools a level of sensitivity, which the token's `clearance` claim must reach.
package toolgate

sensitivity := {
	"ranks": {"public": 0, "internal": 1, "confidential": 2, "restricted": 3},
	"tools": {"confidential": ["acme:crm:export_customers"], "restricted": ["beta:hr:*"]},
}

# A missing or unknown clearance reaches no level.
is_cleared_for(level) if {
	is_string(input.caller.claims.clearance)
	sensitivity.ranks[input.caller.claims.clearance] >= sensitivity.ranks[level]
}

deny contains sprintf("this data is %v, and needs that clearance", [level]) if {
	some level, tools in sensitivity.tools
	calls(tools)
	not is_cleared_for(level)
}

deny contains "the operator must correct `sensitivity` in the policy" if not sensitivity_is_valid

sensitivity_is_valid if {
	is_object(sensitivity.tools)
	every rank in sensitivity.ranks {
		is_number(rank)
	}
	every level, tools in sensitivity.tools {
		level in object.keys(sensitivity.ranks)
		is_list_of_text(tools)
	}
}
