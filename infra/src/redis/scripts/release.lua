-- Releases a call's guards and updates its breaker. Returns 'opened', 'closed' or ''.
-- Runs after breaker.lua and guards.lua.
local verdict = ARGV[4]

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

if is_probe() then
  if verdict == 'Faulty' then
    open_breaker(breaker)
    return 'opened'
  elseif verdict == 'Healthy' then
    redis.call('DEL', breaker)
    return 'closed'
  end
  redis.call('HDEL', breaker, 'probe', 'probe_until')
elseif breaker ~= '' and (verdict == 'Healthy' or verdict == 'Faulty') then
  if count_runs(breaker, verdict == 'Faulty' and 'F' or 'h') > 0 then
    return 'opened'
  end
end
return ''
