# Allows some tools only during working hours, in a time zone with its daylight saving.
package toolgate

working_hours := {
	"tools": ["acme:crm:send_email"],
	"zone": "Europe/Paris",
	"days": {"Monday", "Tuesday", "Wednesday", "Thursday", "Friday"},
	"from": 9,
	"until": 18,
}

is_working_time if {
	now := [input.time.unix * 1000000000, working_hours.zone]
	time.weekday(now) in working_hours.days
	[hour, _, _] := time.clock(now)
	hour >= working_hours.from
	hour < working_hours.until
}

deny contains sprintf("only on working days from %v:00 to %v:00, %v time", [working_hours.from, working_hours.until, working_hours.zone]) if {
	calls(working_hours.tools)
	not is_working_time
}

deny contains "the operator must correct `working_hours` in the policy" if not working_hours_is_valid

working_hours_is_valid if {
	is_list_of_text(working_hours.tools)
	is_list_of_text(working_hours.days)
	is_string(working_hours.zone)
	working_hours.from in numbers.range(0, 23)
	working_hours.until in numbers.range(1, 24)
}
