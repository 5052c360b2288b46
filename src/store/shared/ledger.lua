-- The frame of every ledger's script. It starts a new era if entries may have been lost, in the
-- same atomic step as the operation that relies on them.
--
-- KEYS[1] is a hash of the ledger's state. The others are sorted sets or hashes, and always hold
-- the member "". So a key that is missing was lost. None has a lifetime: sweeps free entries.
-- The exception is a last key named `replicas`, which may be missing.

local call, state = redis.call, KEYS[1]
local operation, now = ARGV[1], tonumber(ARGV[2])
local FIRST = 4 -- of the operation's own arguments
local FORMAT = "1"

local known = call("HMGET", state, "format", "history", "era", "cause", "blind", "forgotten")
if known[1] and known[1] ~= FORMAT then
  return redis.error_reply("ERR its format " .. known[1] .. " needs a newer toolgate")
end
-- It changes at every restart and failover, and differs from node to node.
local replication = call("INFO", "replication")
local history = string.match(replication, "master_replid:(%x+)")
if not history then
  return redis.error_reply("ERR INFO gives no master_replid, so a failover would go unnoticed")
elseif not string.find(replication, "\nrole:master", 1, true) then
  return redis.error_reply("ERR it is not a primary, so what is written here is not shared")
end
local era, cause = tonumber(known[3]), known[4]
-- What was made up to `blind` may have been spent in an earlier era.
local blind = tonumber(known[5]) or 0
-- The highest score that a sweep has dropped.
local forgotten = tonumber(known[6]) or 0
-- It rises from era to era too, so that a return to an earlier one shows.
local calls

local function begin_era(why, blind_until)
  local time = call("TIME")
  local seed = table.concat({ history, state, time[1], time[2], era or 0 }, " ")
  era = math.max(tonumber(string.sub(redis.sha1hex(seed), 1, 8), 16), 1)
  cause, blind = why, math.max(blind, blind_until)
  call("HSET", state, "format", FORMAT, "history", history, "era", era, "cause", cause, "blind", blind)
  calls = math.max(calls, tonumber(ARGV[3]) + 1, time[1] * 1000000 + time[2])
  call("HSET", state, "calls", string.format("%.0f", calls))
end

local function clear_set(key)
  call("UNLINK", key)
  call("ZADD", key, 0, "")
end

local function clear_hash(key)
  call("UNLINK", key)
  call("HSET", key, "", "")
end

local function count(set)
  return call("ZCARD", set) - 1
end

-- At most `limit` members of a sorted set whose score is at most `score`.
local function due(set, score, limit)
  return call("ZRANGE", set, "(0", score, "BYSCORE", "LIMIT", 0, limit)
end

-- Drops those members, and returns how many there were.
local function forget(set, score, limit)
  local dropped = math.min(call("ZCOUNT", set, "(0", score), limit)
  if dropped > 0 then
    local last = call("ZRANGE", set, dropped, dropped, "WITHSCORES")
    call("HSET", state, "forgotten", math.max(forgotten, tonumber(last[2])))
    call("ZREMRANGEBYRANK", set, 1, dropped)
  end
  return dropped
end

-- A kind sets `clear`, `sweep` if its entries expire, and `lost` if it has more to do after a loss.
-- `upgrade` adds the keys that an earlier release did not have. `failover.lua` sets `on_sweep`.
local clear, sweep, lost, upgrade, on_sweep
local operations = {}

-- The kind's own code.

function operations.sweep()
  local limit = tonumber(ARGV[FIRST])
  local dropped, entries = sweep(limit)
  local is_failover_possible = on_sweep and on_sweep(ARGV[FIRST + 1])
  local memory = call("INFO", "memory")
  local evicts = string.find(memory, "maxmemory_policy:allkeys", 1, true)
    and not string.find(memory, "\nmaxmemory:0\r", 1, true)
  return { dropped == limit and 1 or 0, entries, evicts and 1 or 0, is_failover_possible and 1 or 0 }
end

if era and upgrade then
  upgrade()
end
local loss
local required = on_sweep and #KEYS - 1 or #KEYS
local present = call("EXISTS", unpack(KEYS, 1, required))
calls = call("HINCRBY", state, "calls", 1)
if present < required or not era then
  loss = present == 0 and "empty" or "keys missing"
  clear()
elseif known[2] ~= history then
  loss = "restart or failover"
elseif calls <= tonumber(ARGV[3]) then
  loss = "rolled back"
end
if loss then
  begin_era(loss, now + SKEW + CLOCK_SLACK)
  if lost then
    lost()
  end
end

local answer = operations[operation]()
return { era, calls, cause, answer }
