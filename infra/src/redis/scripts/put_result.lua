-- Caches one result, evicting others to stay within the tenant's budget. Runs after results.lua.
local tool = ARGV[2]
local name = ARGV[3]
local value = ARGV[4]
local lifetime = ARGV[5]
local budget = tonumber(ARGV[6])
local generation = ARGV[7]
-- An entry also costs its key, and its place in the index.
local size = #value + 256
if size > budget or (redis.call('HGET', counts, 'generation:' .. tool) or '0') ~= generation then
  return
end
remove(name)
while tonumber(redis.call('HGET', counts, 'bytes') or 0) + size > budget do
  local first = redis.call('ZRANGE', index, 0, 0)[1]
  if not first then
    redis.call('HSET', counts, 'bytes', 0)
    break
  end
  redis.call('HINCRBY', counts, 'evictions', remove(first))
end
redis.call('SET', prefix .. name, value, 'PX', lifetime)
redis.call('ZADD', index, string.format('%d', now + lifetime), name)
redis.call('HSET', counts, 'size:' .. name, size)
redis.call('HINCRBY', counts, 'bytes', size)
