-- Releases a call's guards and updates its breaker. Returns 'opened', 'closed' or ''.
-- Runs after guards.lua.
local verdict = ARGV[4]
local window = tonumber(ARGV[5])
local min_runs = tonumber(ARGV[6])
local failure_rate = tonumber(ARGV[7])
local open_for = tonumber(ARGV[8])
local day = 86400000

for _, key in ipairs({ lock, single_flight }) do
  if key ~= '' and not is_held_by_another(key) then
    redis.call('DEL', key)
  end
end
if slots ~= '' then
  redis.call('ZREM', slots, token)
end
if agent ~= '' then
  redis.call('ZREM', agent, agent_entry)
end
if recent_starts ~= '' and verdict == 'NotRun' then
  redis.call('ZREM', recent_starts, token)
end

local function open_breaker()
  redis.call('DEL', breaker)
  redis.call('HSET', breaker, 'open_until', integer_text(now + open_for))
  extend_ttl(breaker, open_for + day)
  return 'opened'
end

if is_probe() then
  if verdict == 'Faulty' then
    return open_breaker()
  elseif verdict == 'Healthy' then
    redis.call('DEL', breaker)
    return 'closed'
  end
  redis.call('HDEL', breaker, 'probe', 'probe_until')
elseif breaker ~= '' and (verdict == 'Healthy' or verdict == 'Faulty') then
  -- A run that began before the breaker opened says nothing about whether it may close.
  if redis.call('HEXISTS', breaker, 'open_until') == 0 then
    -- The latest runs are kept as a string of letters: F for faulty, and h for healthy.
    local earlier_runs = redis.call('HGET', breaker, 'runs') or ''
    local runs = (earlier_runs .. (verdict == 'Faulty' and 'F' or 'h')):sub(-window)
    local _, failures = runs:gsub('F', '')
    if #runs >= min_runs and failures * 100 >= failure_rate * #runs then
      return open_breaker()
    end
    redis.call('HSET', breaker, 'runs', runs)
    extend_ttl(breaker, day)
  end
end
return ''
