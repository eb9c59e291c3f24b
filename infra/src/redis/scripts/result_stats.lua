-- Returns a tenant's number of entries, and its counts. Runs after results.lua.
local found = {}
for _, name in ipairs({ 'bytes', 'hits', 'misses', 'evictions' }) do
  table.insert(found, name)
  table.insert(found, redis.call('HGET', counts, name) or '0')
end
return { redis.call('ZCARD', index), found }
