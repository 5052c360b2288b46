# Refuses every change to production during a freeze.
package toolgate

freezes := [{"from": "2026-12-21T00:00:00Z", "until": "2027-01-04T00:00:00Z"}]

deny contains sprintf("production is frozen until %v", [freeze.until]) if {
	input.tool.environment == "prod"
	input.tool.effect != "read"
	some freeze in freezes
	now := input.time.unix * 1000000000
	now >= time.parse_rfc3339_ns(freeze.from)
	now < time.parse_rfc3339_ns(freeze.until)
}

deny contains "the operator must correct `freezes` in the policy" if not freezes_are_valid

freezes_are_valid if {
	is_array(freezes)
	every freeze in freezes {
		time.parse_rfc3339_ns(freeze.from) < time.parse_rfc3339_ns(freeze.until)
	}
}
