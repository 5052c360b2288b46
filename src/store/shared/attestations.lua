-- `spent` scores each attestation's id by its expiry.

function clear()
  clear_set(spent)
end

function sweep(limit)
  return forget(spent, now - SKEW - CLOCK_SLACK, limit), count(spent)
end

-- Answers whether it is fresh, or nil for want of room.
function operations.spend()
  local id, issued, expires = ARGV[FIRST], tonumber(ARGV[FIRST + 1]), tonumber(ARGV[FIRST + 2])
  if issued <= blind or expires <= forgotten or call("ZSCORE", spent, id) then
    return 0
  end
  return not NO_ROOM and call("ZADD", spent, expires, id)
end
