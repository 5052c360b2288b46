# A call needs `allow`, and no message in `deny`. Policy only narrows what personas and
# whitelists grant, so it is safe to allow by default and list what to refuse.
package toolgate

default allow := true

# Whether the call is to one of these tools. `*` matches within one segment.
calls(patterns) if {
	some pattern in patterns
	glob.match(pattern, [":"], input.tool.name)
}

# For checking settings. A rule whose settings are mistyped would otherwise never fire.
is_list_of_text(list) if {
	type_name(list) in {"array", "set"}
	every item in list {
		is_string(item)
	}
}
