# Caps the `amount` argument.
package toolgate

amount_limit := {"tools": ["acme:billing:refund"], "most": 500}

# Stated as what is acceptable, so that a missing or mistyped amount is refused too.
amount_is_within_limit if {
	is_number(input.arguments.amount)
	input.arguments.amount >= 0
	input.arguments.amount <= amount_limit.most
}

deny contains sprintf("amount must be a number from 0 to %v", [amount_limit.most]) if {
	calls(amount_limit.tools)
	not amount_is_within_limit
}

deny contains "the operator must correct `amount_limit` in the policy" if not amount_limit_is_valid

amount_limit_is_valid if {
	is_list_of_text(amount_limit.tools)
	is_number(amount_limit.most)
}
