-- `records` maps a key to its text, and `expiry` scores it by its end. `lists` is ordered by its
-- members alone: a place (a list's digest and a rank), then the key. `places` holds each key's.

function clear()
  clear_hash(records)
  clear_set(expiry)
  clear_set(lists)
  clear_hash(places)
  call("HSET", state, "bytes", 0)
end

-- A record from an older snapshot may be a grant that was spent or revoked since.
lost = clear

local function get(key, time)
  return (tonumber(call("ZSCORE", expiry, key)) or 0) > time and call("HGET", records, key)
end

-- Adds a record to its lists and to the table's size, or with -1 takes it out.
local function account(key, own, sign)
  for at = 1, #own, PLACE do
    local member = string.sub(own, at, at + PLACE - 1) .. key
    if sign > 0 then
      call("ZADD", lists, 0, member)
    else
      call("ZREM", lists, member)
    end
  end
  call("HINCRBY", state, "bytes", sign * (call("HSTRLEN", records, key) + 200 + 4 * #own))
end

local function remove(key)
  local own = call("HGET", places, key)
  if own then
    account(key, own, -1)
    call("HDEL", records, key)
    call("HDEL", places, key)
  end
  call("ZREM", expiry, key)
end

function sweep(limit)
  local keys = due(expiry, now - CLOCK_SLACK, limit)
  for _, key in ipairs(keys) do
    remove(key)
  end
  return #keys, count(expiry)
end

function operations.read()
  local time, texts = tonumber(ARGV[FIRST]), {}
  for at = FIRST + 1, #ARGV do
    texts[at - FIRST] = get(ARGV[at], time)
  end
  return texts
end

-- Each edit is a verb, a key, a text, an end and places. Answers nil for want of room.
-- A call with a receipt gets the same answer if it is sent again.
function operations.commit()
  local time, receipt, adds, replaces = tonumber(ARGV[FIRST]), ARGV[FIRST + 1], false, false
  local used_bytes, is_admitted = tonumber(call("HGET", state, "bytes")), true
  if receipt ~= "" and call("ZSCORE", expiry, receipt) then
    return 1
  end
  for at = FIRST + 2, #ARGV, 5 do
    local verb, key, text = unpack(ARGV, at, at + 2)
    if (verb == "holds" and get(key, time) ~= text) or (verb == "lacks" and get(key, time)) then
      return 0
    elseif verb == "reserve" then
      is_admitted = is_admitted and used_bytes < tonumber(ARGV[at + 3])
    elseif verb == "put" then
      local own = call("HGET", places, key)
      adds, replaces = adds or not own, replaces or (own and own ~= "")
    end
  end
  -- What is there can always be changed, so that a full table still takes a revocation.
  if not is_admitted or (adds and not replaces and (NO_ROOM or used_bytes > CAPACITY)) then
    return false
  end
  if receipt ~= "" then
    call("ZADD", expiry, time + RECEIPT_SECONDS, receipt)
  end
  for at = FIRST + 2, #ARGV, 5 do
    local verb, key, text, ends, own = unpack(ARGV, at, at + 4)
    if verb == "put" or verb == "remove" then
      remove(key)
    end
    if verb == "put" then
      call("HSET", records, key, text)
      call("HSET", places, key, own)
      call("ZADD", expiry, ends, key)
      account(key, own, 1)
    end
  end
  return 1
end

function operations.list()
  local time, limit = tonumber(ARGV[FIRST]), tonumber(ARGV[FIRST + 1])
  local lowest, below, texts = ARGV[FIRST + 2], ARGV[FIRST + 3], {}
  while #texts < limit do
    local wanted = math.min(limit - #texts, 500)
    local members = call("ZRANGE", lists, "(" .. below, "[" .. lowest, "BYLEX", "REV", "LIMIT", 0, wanted)
    for _, member in ipairs(members) do
      texts[#texts + 1] = get(string.sub(member, PLACE + 1), time) or nil
      below = member
    end
    if #members < wanted then
      break
    end
  end
  return texts
end
