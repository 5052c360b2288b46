# The business rules of opa.rego. The rest of that file is toolgate's own work.
package toolgate

default allow := true

deny contains "restricted data" if data.sensitivity[input.tool.api] == "restricted"

deny contains "amount over the limit" if input.arguments.amount > data.limits[input.caller.tenant]
