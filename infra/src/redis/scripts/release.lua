local verdict, window, needed = ARGV[4], tonumber(ARGV[5]), tonumber(ARGV[6])
local failure_rate, open_for = tonumber(ARGV[7]), tonumber(ARGV[8])
local day = 86400000

for _, key in ipairs({ lock, flight }) do
  if key ~= '' and not is_anothers(key) then
    redis.call('DEL', key)
  end
end
if slots ~= '' then
  redis.call('ZREM', slots, token)
end
if agent ~= '' then
  redis.call('ZREM', agent, part)
end
if starts ~= '' and verdict == 'Unused' then
  redis.call('ZREM', starts, token)
end

local function open()
  redis.call('DEL', breaker)
  redis.call('HSET', breaker, 'open_until', whole(now + open_for))
  keep_at_least(breaker, open_for + day)
  return 'opened'
end

if is_probe() then
  if verdict == 'Faulty' then
    return open()
  elseif verdict == 'Healthy' then
    redis.call('DEL', breaker)
    return 'closed'
  end
  redis.call('HDEL', breaker, 'probe', 'probe_until')
elseif breaker ~= '' and (verdict == 'Healthy' or verdict == 'Faulty') then
  -- A run that began before the breaker opened says nothing about whether it may close.
  if redis.call('HEXISTS', breaker, 'open_until') == 0 then
    local runs = ((redis.call('HGET', breaker, 'runs') or '') .. (verdict == 'Faulty' and 'F' or 'h')):sub(-window)
    local _, failures = runs:gsub('F', '')
    if #runs >= needed and failures * 100 >= failure_rate * #runs then
      return open()
    end
    redis.call('HSET', breaker, 'runs', runs)
    keep_at_least(breaker, day)
  end
end
return ''
