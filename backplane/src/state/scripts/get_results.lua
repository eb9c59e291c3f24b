-- Keys come in pairs: a result, and its tenant's counts.
local found = {}
for position = 1, #KEYS, 2 do
  local value = redis.call('GET', KEYS[position])
  redis.call('HINCRBY', KEYS[position + 1], value and 'hits' or 'misses', 1)
  table.insert(found, value)
end
return found
