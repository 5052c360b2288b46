-- Prevents replays between two primaries. After a failover the former primary can still accept
-- writes, from toolgate replicas that are connected to it. So the new primary treats everything
-- without a nonce as possibly spent, until each of those replicas has reached it.
--
-- `replicas` scores each replica by the time of its last sweep, or by 0 while it is awaited.

local HEARTBEAT_TTL_SECONDS = 15

function lost()
  if call("ZUNIONSTORE", replicas, 1, replicas, "WEIGHTS", 0) > 0 then
    call("HSETNX", state, "blind_before_wait", blind)
    blind = math.max(blind, now + FAILOVER_SECONDS + SKEW + CLOCK_SLACK)
    call("HSET", state, "blind", blind, "wait_deadline", now + FAILOVER_SECONDS)
  end
end

local function record_heartbeat(replica_id)
  call("ZADD", replicas, math.max(now, 1), replica_id)
  call("ZREMRANGEBYSCORE", replicas, "(0", now - HEARTBEAT_TTL_SECONDS)
  local blind_before_wait, deadline = unpack(call("HMGET", state, "blind_before_wait", "wait_deadline"))
  if not deadline then
    return
  elseif now >= tonumber(deadline) then
    call("ZREMRANGEBYSCORE", replicas, 0, 0)
  elseif call("ZCOUNT", replicas, 0, 0) == 0 then
    call("HSET", state, "blind", math.max(tonumber(blind_before_wait), now + SKEW + CLOCK_SLACK))
  else
    return
  end
  call("HDEL", state, "blind_before_wait", "wait_deadline")
end

-- On the former primary, a failover shows only as the loss of a standby.
local function has_lost_standby()
  local _, standby_count = string.gsub(replication, "state=online,offset=%d+,lag=[012]%D", "")
  local previous_count, lost_at = unpack(call("HMGET", state, "standby_count", "standby_lost_at"))
  if standby_count < (tonumber(previous_count) or 0) then
    lost_at = now
  end
  call("HSET", state, "standby_count", standby_count, "standby_lost_at", lost_at or 0)
  return math.abs(now - (tonumber(lost_at) or 0)) < FAILOVER_SECONDS
end

-- Returns whether the replica should check that its URL still leads to this server.
function on_sweep(replica_id)
  record_heartbeat(replica_id)
  return has_lost_standby()
end

