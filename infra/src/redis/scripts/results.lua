-- The start of each script that keeps a tenant's index of results. The index is scored by expiry. The hash of counts
-- also holds each entry's size under "size:NAME" and each tool's generation under "generation:TOOL".
local index, counts, prefix = KEYS[1], KEYS[2], ARGV[1]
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

for _, name in ipairs(redis.call('ZRANGEBYSCORE', index, '-inf', string.format('%d', now), 'LIMIT', 0, 500)) do
  remove(name)
end
