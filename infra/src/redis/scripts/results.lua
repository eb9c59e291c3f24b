-- The shared prelude of the scripts that maintain a tenant's index of cached results.
-- The index is scored by expiry. The hash of counts also holds each entry's size under
-- "size:NAME", and each tool's generation under "generation:TOOL".
local index = KEYS[1]
local counts = KEYS[2]
local prefix = ARGV[1]
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function remove(name)
  local size = redis.call('HGET', counts, 'size:' .. name)
  if size then
    redis.call('HINCRBY', counts, 'bytes', '-' .. size)
    redis.call('HDEL', counts, 'size:' .. name)
  end
  redis.call('ZREM', index, name)
  return redis.call('DEL', prefix .. name)
end

local now_text = string.format('%d', now)
local expired = redis.call('ZRANGEBYSCORE', index, '-inf', now_text, 'LIMIT', 0, 500)
for _, name in ipairs(expired) do
  remove(name)
end
