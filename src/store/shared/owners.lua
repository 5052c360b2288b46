-- `owners` maps an id to its owner, `idle` scores it by its expiry, and `held` counts the ids of
-- each owner.
--
-- `recency` and `details` index the ids for quotas. An id that has no index entry gets one at its
-- next use. `recency` is ordered by its members: owner, sequence number, id. `details` maps an id
-- to that member, "o" and an id to its origin, and "b" and an owner to its size in bytes.

local OWNER, FOREIGN, UNKNOWN, FULL = "owner", "foreign", "unknown", "full"

local function clear_index()
  clear_hash(details)
  clear_set(recency)
  call("HSET", state, "bytes", 0)
end

function clear()
  clear_hash(owners)
  clear_set(idle)
  clear_hash(held)
  clear_index()
end

function upgrade()
  if call("HEXISTS", state, "bytes") == 0 then
    clear_index()
  end
end

local function get_used_bytes()
  return tonumber(call("HGET", state, "bytes"))
end

local function get_owner_bytes(owner)
  return tonumber(call("HGET", details, "b" .. owner)) or 0
end

local function add_bytes(owner, bytes)
  call("HINCRBY", state, "bytes", bytes)
  if call("HINCRBY", details, "b" .. owner, bytes) <= 0 then
    call("HDEL", details, "b" .. owner)
  end
end

local function unindex(id)
  local member = call("HGET", details, id)
  if member then
    add_bytes(string.sub(member, 1, #id), -ENTRY_BYTES - call("HSTRLEN", details, "o" .. id))
    call("ZREM", recency, member)
    call("HDEL", details, id, "o" .. id)
  end
end

local function remove(id)
  local owner = call("HGET", owners, id)
  if owner then
    call("HDEL", owners, id)
    if call("HINCRBY", held, owner, -1) <= 0 then
      call("HDEL", held, owner)
    end
  end
  call("ZREM", idle, id)
  unindex(id)
end

local function get_owner(id, time)
  return (tonumber(call("ZSCORE", idle, id)) or 0) > time and call("HGET", owners, id)
end

-- Extends the expiry of `id`, and makes it the most recently used id of `owner`.
local function touch(id, owner, time, is_replaceable)
  local member = call("HGET", details, id)
  if member and string.sub(member, 1, #owner) == owner then
    call("ZREM", recency, member)
  else
    unindex(id)
    add_bytes(owner, ENTRY_BYTES)
  end
  member = owner .. struct.pack(">I8", calls) .. id
  call("HSET", details, id, member)
  call("ZADD", recency, 0, member)
  local is_short = is_replaceable
    and (get_owner_bytes(owner) > HEAVY_OWNER_BYTES or get_used_bytes() > NEARLY_FULL_BYTES)
  call("ZADD", idle, "GT", time + (is_short and SHORT_IDLE_SECONDS or IDLE_SECONDS), id)
end

-- Evicts up to twice `added_bytes`, so an owner above its quota shrinks with each claim.
local function enforce_quota(owner, added_bytes)
  local quota = math.max((CAPACITY_BYTES - get_used_bytes()) / FREE_SPACE_DIVISOR, MIN_QUOTA_BYTES)
  local target_bytes = math.max(quota - added_bytes, get_owner_bytes(owner) - 2 * added_bytes, 0)
  while get_owner_bytes(owner) > target_bytes do
    local member = call("ZRANGE", recency, "[" .. owner, "+", "BYLEX", "LIMIT", 0, 1)[1]
    local id = string.sub(member, -#owner)
    if call("HGET", owners, id) == owner then
      remove(id)
    else
      unindex(id)
    end
  end
end

function sweep(limit)
  local ids = due(idle, now, limit)
  for _, id in ipairs(ids) do
    remove(id)
  end
  return #ids, count(idle)
end

local function parse_arguments()
  local time, caller, id, is_replaceable, origin = unpack(ARGV, FIRST)
  return tonumber(time), caller, id, is_replaceable == "1", origin
end

-- Returns the ownership and the origin.
function operations.use()
  local time, caller, id, is_replaceable = parse_arguments()
  local owner = get_owner(id, time)
  if owner ~= caller then
    return { owner and FOREIGN or UNKNOWN, false }
  end
  touch(id, owner, time, is_replaceable)
  return { OWNER, call("HGET", details, "o" .. id) }
end

function operations.claim()
  local time, caller, id, is_replaceable, origin = parse_arguments()
  local current = operations.use()
  if current[1] == FOREIGN or (current[1] == OWNER and (not origin or origin == current[2])) then
    return current
  elseif NO_ROOM then
    return { FULL, false }
  end
  local added_bytes = ENTRY_BYTES + #(origin or "")
  remove(id)
  enforce_quota(caller, added_bytes)
  if get_used_bytes() + added_bytes > CAPACITY_BYTES then
    return { FULL, false }
  end
  call("HSET", owners, id, caller)
  call("HINCRBY", held, caller, 1)
  touch(id, caller, time, is_replaceable)
  if origin then
    call("HSET", details, "o" .. id, origin)
    add_bytes(caller, #origin)
  end
  return { OWNER, origin or false }
end

function operations.release()
  local owner, id = unpack(ARGV, FIRST)
  if call("HGET", owners, id) ~= owner then
    return 0
  end
  remove(id)
  return 1
end

function operations.owned()
  local time, owner, answers = tonumber(ARGV[FIRST]), ARGV[FIRST + 1], {}
  for at = FIRST + 2, #ARGV do
    answers[#answers + 1] = get_owner(ARGV[at], time) == owner and 1 or 0
  end
  return answers
end
