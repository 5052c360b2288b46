-- `entries` maps a key to its JSON, `versions` to its version and rank, and `changes` scores it
-- by the number of its last change.
--
-- After a loss the registry is unsettled, until the replicas have had time to restore what they
-- know. Until then nobody may take it for complete.

function clear()
  clear_hash(entries)
  clear_hash(versions)
  clear_set(changes)
end

local function milliseconds()
  local time = call("TIME")
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

function lost()
  call("HSET", state, "unsettled", milliseconds())
end

-- A replica that is `busy` reading or restoring entries gets more time.
local function is_settled(busy)
  local since = tonumber(call("HGET", state, "unsettled"))
  if since and math.abs(milliseconds() - since) >= SETTLE_MS then
    call("HDEL", state, "unsettled")
    return true
  elseif since and busy then
    lost()
  end
  return not since
end

local function version_of(key)
  local version, rank = string.match(call("HGET", versions, key) or "-1 0", "(.+) (.+)")
  return tonumber(version), tonumber(rank)
end

local function put(key, version, rank, json)
  call("HSET", entries, key, json)
  call("HSET", versions, key, version .. " " .. rank)
  call("ZADD", changes, call("HINCRBY", state, "changes", 1), key)
end

-- The entries after a change's number, the last one's number, the secret, and whether it is settled.
function operations.changes()
  local last, page = tonumber(ARGV[FIRST]), {}
  local changed = call("ZRANGE", changes, "(" .. ARGV[FIRST], "+inf", "BYSCORE", "LIMIT", 0, PAGE)
  if #changed > 0 then
    page = call("HMGET", entries, unpack(changed))
    last = tonumber(call("ZSCORE", changes, changed[#changed]))
  end
  return { page, last, call("HGET", state, "secret") or "", is_settled(#page == PAGE) and 1 or 0 }
end

-- Answers whether it was written, and the key's entry; or nil while the registry is unsettled.
function operations.register()
  local key, version, rank, json = unpack(ARGV, FIRST, FIRST + 3)
  if not is_settled(false) then
    return false
  elseif version_of(key) >= tonumber(version) then
    return { 0, call("HGET", entries, key) }
  end
  put(key, version, rank, json)
  return { 1, json }
end

function operations.restore()
  local restored = 0
  for at = FIRST, #ARGV, 4 do
    local key, version, rank, json = unpack(ARGV, at, at + 3)
    local known_version, known_rank = version_of(key)
    local ahead = tonumber(version) - known_version
    if ahead > 0 or (ahead == 0 and tonumber(rank) > known_rank) then
      put(key, version, rank, json)
      restored = restored + 1
    end
  end
  is_settled(true)
  return restored
end

-- Replaces the secret if it is still the given one. Answers with the one in force.
function operations.offer_secret()
  if (call("HGET", state, "secret") or ARGV[FIRST]) == ARGV[FIRST] then
    call("HSET", state, "secret", ARGV[FIRST + 1])
  end
  return call("HGET", state, "secret")
end
