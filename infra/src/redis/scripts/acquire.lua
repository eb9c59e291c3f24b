-- Takes all of a call's guards, or none. Returns what happened, and a detail.
-- Runs after guards.lua.
local result = KEYS[8]
local counts = KEYS[9]
local max_concurrency = tonumber(ARGV[4])
local calls = tonumber(ARGV[5])
local period = tonumber(ARGV[6])
local has_waited_for_rate_limit = ARGV[7] == '1'
local tool = ARGV[8]

local cached = result ~= '' and redis.call('GET', result)
if cached then
  return { 'cached', cached }
end

local state = breaker ~= ''
  and redis.call('HMGET', breaker, 'open_until', 'probe', 'probe_until')
  or {}
if state[1] then
  local is_probing = state[2] and state[2] ~= token
  local blocked_until = math.max(tonumber(state[1]), is_probing and tonumber(state[3]) or 0)
  if now < blocked_until then
    return { 'open', integer_text(blocked_until - now) }
  end
end

if is_held_by_another(single_flight) then
  return { 'identical_call', '' }
end
if is_held_by_another(lock) then
  return { 'lock', '' }
end

if slots ~= '' then
  redis.call('ZREMRANGEBYSCORE', slots, '-inf', integer_text(now))
  if not redis.call('ZSCORE', slots, token) and redis.call('ZCARD', slots) >= max_concurrency then
    return { 'max_concurrency', '' }
  end
end

if agent ~= '' and not redis.call('ZSCORE', agent, agent_entry) then
  redis.call('ZREMRANGEBYSCORE', agent, '-inf', integer_text(now))
  local entries = redis.call('ZRANGE', agent, 0, -1)
  local memory_left = tonumber(ARGV[9])
  local cpu_left = tonumber(ARGV[10])
  table.insert(entries, agent_entry)
  for _, each in ipairs(entries) do
    local memory, cpu = each:match('^(%d+) (%d+)')
    memory_left, cpu_left = memory_left - memory, cpu_left - cpu
  end
  if memory_left < 0 or cpu_left < 0 then
    return { 'agent_limits', '' }
  end
end

-- The sliding window of recent starts enforces the rate limit. Turns only space out the calls that
-- wait, so that they come back one by one and a new call goes behind them.
if recent_starts ~= '' and not redis.call('ZSCORE', recent_starts, token) then
  redis.call('ZREMRANGEBYSCORE', recent_starts, '-inf', integer_text(now - period))
  local free_at = now
  if redis.call('ZCARD', recent_starts) >= calls then
    free_at = tonumber(redis.call('ZRANGE', recent_starts, 0, 0, 'WITHSCORES')[2]) + period
  end
  -- No call has started for a whole period, so those that had turns have expired or been cancelled.
  if redis.call('EXISTS', recent_starts) == 0 then
    redis.call('DEL', last_turn_key)
  end
  local last_turn = tonumber(redis.call('GET', last_turn_key) or 0)
  if not has_waited_for_rate_limit and (free_at > now or last_turn > now) then
    free_at = math.max(free_at, last_turn + period / calls)
    local ttl = integer_text(free_at - now + 1)
    redis.call('SET', last_turn_key, string.format('%.3f', free_at), 'PX', ttl)
  end
  if free_at > now then
    return { 'rate_limit', integer_text(free_at - now) }
  end
  redis.call('ZADD', recent_starts, integer_text(now), token)
  extend_ttl(recent_starts, period)
end

if state[1] then
  redis.call('HSET', breaker, 'probe', token)
end
hold_guards()
return { 'all', redis.call('HGET', counts, 'generation:' .. tool) or '0' }
