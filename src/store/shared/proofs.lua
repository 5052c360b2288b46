-- `spent` scores each proof's fingerprint by when it was made. `shares` counts the proofs of each
-- holder for a minute at a time, once the ledger is half full.

function clear()
  clear_set(spent)
  clear_hash(shares)
end

function sweep(limit)
  if math.abs(now - (tonumber(call("HGET", state, "counted")) or 0)) >= FRESH_FOR then
    call("HSET", state, "counted", now)
    -- While its slot is being moved, a key that is deleted cannot be made again.
    if call("HLEN", shares) > 1 then
      clear_hash(shares)
    end
  end
  return forget(spent, now - FRESH_FOR - SKEW - CLOCK_SLACK, limit), count(spent)
end

-- Takes many proofs, and answers with a letter for each.
function operations.spend()
  local capacity, nearly_full = tonumber(ARGV[FIRST]), tonumber(ARGV[FIRST + 1])
  local share, batch = tonumber(ARGV[FIRST + 2]), ARGV[FIRST + 3]
  local entries, answers, at = count(spent), {}, 1

  local function refusal(holder, nonce_era, made)
    if nonce_era == 0 then
      if made <= blind or made <= forgotten then
        return "n"
      end
    elseif nonce_era ~= era then
      return "n"
    elseif made <= forgotten then
      -- Fresh for its replica, yet swept for another. No nonce would help within this era.
      begin_era("clocks disagree", forgotten)
      forgotten = 0
      call("HSET", state, "forgotten", 0)
      return "n"
    end
    if NO_ROOM then
      return "m"
    elseif entries >= capacity then
      return "c"
    elseif entries >= nearly_full and (tonumber(call("HGET", shares, holder)) or 0) > share then
      return "s"
    end
  end

  while at <= #batch do
    local proof, holder, nonce_era, made
    proof, holder, nonce_era, made, at = struct.unpack(">c16c8I4i8", batch, at)
    local answer = refusal(holder, nonce_era, made)
    if answer then
      answer = call("ZSCORE", spent, proof) and "r" or answer
    elseif call("ZADD", spent, "NX", made, proof) == 0 then
      answer = "r"
    else
      answer, entries = "f", entries + 1
      if entries * 2 > capacity then
        call("HINCRBY", shares, holder, 1)
      end
    end
    answers[#answers + 1] = answer
  end
  return table.concat(answers)
end
