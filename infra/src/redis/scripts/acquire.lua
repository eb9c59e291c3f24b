local result, counts = KEYS[8], KEYS[9]
local most, calls, period = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local had_turn, tool = ARGV[7] == '1', ARGV[8]

local cached = result ~= '' and redis.call('GET', result)
if cached then
  return { 'cached', cached }
end

local state = breaker ~= '' and redis.call('HMGET', breaker, 'open_until', 'probe', 'probe_until') or {}
if state[1] then
  local is_probing = state[2] and state[2] ~= token
  local shut_until = math.max(tonumber(state[1]), is_probing and tonumber(state[3]) or 0)
  if now < shut_until then
    return { 'open', whole(shut_until - now) }
  end
end

if is_anothers(flight) then
  return { 'identical_call', '' }
end
if is_anothers(lock) then
  return { 'lock', '' }
end

if slots ~= '' then
  redis.call('ZREMRANGEBYSCORE', slots, '-inf', whole(now))
  if not redis.call('ZSCORE', slots, token) and redis.call('ZCARD', slots) >= most then
    return { 'max_concurrency', '' }
  end
end

if agent ~= '' and not redis.call('ZSCORE', agent, part) then
  redis.call('ZREMRANGEBYSCORE', agent, '-inf', whole(now))
  local parts, memory_left, cpu_left = redis.call('ZRANGE', agent, 0, -1), tonumber(ARGV[9]), tonumber(ARGV[10])
  table.insert(parts, part)
  for _, each in ipairs(parts) do
    local memory, cpu = each:match('^(%d+) (%d+)')
    memory_left, cpu_left = memory_left - memory, cpu_left - cpu
  end
  if memory_left < 0 or cpu_left < 0 then
    return { 'agent_limits', '' }
  end
end

-- The window of recent starts is the limit. The turn only spreads those who wait, so that they come back one by one
-- and a newcomer goes behind them.
if starts ~= '' and not redis.call('ZSCORE', starts, token) then
  redis.call('ZREMRANGEBYSCORE', starts, '-inf', whole(now - period))
  local free_at = now
  if redis.call('ZCARD', starts) >= calls then
    free_at = tonumber(redis.call('ZRANGE', starts, 0, 0, 'WITHSCORES')[2]) + period
  end
  -- Nobody has taken a turn for a whole period, so those who had them have expired or been cancelled.
  if redis.call('EXISTS', starts) == 0 then
    redis.call('DEL', turn)
  end
  local last_turn = tonumber(redis.call('GET', turn) or 0)
  if not had_turn and (free_at > now or last_turn > now) then
    free_at = math.max(free_at, last_turn + period / calls)
    redis.call('SET', turn, string.format('%.3f', free_at), 'PX', whole(free_at - now + 1))
  end
  if free_at > now then
    return { 'rate_limit', whole(free_at - now) }
  end
  redis.call('ZADD', starts, whole(now), token)
  keep_at_least(starts, period)
end

if state[1] then
  redis.call('HSET', breaker, 'probe', token)
end
hold()
return { 'all', redis.call('HGET', counts, 'generation:' .. tool) or '0' }
