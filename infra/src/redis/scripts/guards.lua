-- The shared prelude of acquire.lua, renew.lua and release.lua.
-- A guard that the call does not have has the key ''.
local lock = KEYS[1]
local single_flight = KEYS[2]
local slots = KEYS[3]
local recent_starts = KEYS[4]
local last_turn_key = KEYS[5]
local breaker = KEYS[6]
local token = ARGV[1]
local lease = tonumber(ARGV[2])
-- The set of the agent's running calls, and this call's entry in it: "MEMORY CPU TOKEN".
local agent = KEYS[7]
local agent_entry = ARGV[3]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Lua would write a large number with an exponent.
local function integer_text(number)
  return string.format('%d', math.ceil(number))
end

local function extend_ttl(key, milliseconds)
  if redis.call('PTTL', key) < milliseconds then
    redis.call('PEXPIRE', key, integer_text(milliseconds))
  end
end

local function is_held_by_another(key)
  return key ~= '' and (redis.call('GET', key) or token) ~= token
end

local function is_probe()
  return breaker ~= '' and redis.call('HGET', breaker, 'probe') == token
end

local function hold_guards()
  for _, key in ipairs({ lock, single_flight }) do
    if key ~= '' and not is_held_by_another(key) then
      redis.call('SET', key, token, 'PX', integer_text(lease))
    end
  end
  if slots ~= '' then
    redis.call('ZADD', slots, integer_text(now + lease), token)
    extend_ttl(slots, lease)
  end
  if agent ~= '' then
    redis.call('ZADD', agent, integer_text(now + lease), agent_entry)
    extend_ttl(agent, lease)
  end
  if is_probe() then
    redis.call('HSET', breaker, 'probe_until', integer_text(now + lease))
  end
end
