-- The start of each script over a call's guards. A guard that the call lacks has the key ''.
local lock, flight, slots, starts, turn, breaker = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5], KEYS[6]
local token, lease = ARGV[1], tonumber(ARGV[2])
-- The agent's running calls, and this one as it is listed there: its memory, its CPU and its token.
local agent, part = KEYS[7], ARGV[3]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Lua would write a large number with an exponent.
local function whole(number)
  return string.format('%d', math.ceil(number))
end

local function keep_at_least(key, milliseconds)
  if redis.call('PTTL', key) < milliseconds then
    redis.call('PEXPIRE', key, whole(milliseconds))
  end
end

local function is_anothers(key)
  return key ~= '' and (redis.call('GET', key) or token) ~= token
end

local function is_probe()
  return breaker ~= '' and redis.call('HGET', breaker, 'probe') == token
end

local function hold()
  for _, key in ipairs({ lock, flight }) do
    if key ~= '' and not is_anothers(key) then
      redis.call('SET', key, token, 'PX', whole(lease))
    end
  end
  if slots ~= '' then
    redis.call('ZADD', slots, whole(now + lease), token)
    keep_at_least(slots, lease)
  end
  if agent ~= '' then
    redis.call('ZADD', agent, whole(now + lease), part)
    keep_at_least(agent, lease)
  end
  if is_probe() then
    redis.call('HSET', breaker, 'probe_until', whole(now + lease))
  end
end
