-- Looks up cached results. Keys come in pairs: a result, and its tenant's counts.
-- Past 16 MiB the rest are reported as misses, and are left for the workers to find.
local found = {}
local room = 16 * 1024 * 1024
for position = 1, #KEYS, 2 do
  local value = room > 0 and redis.call('GET', KEYS[position])
  redis.call('HINCRBY', KEYS[position + 1], value and 'hits' or 'misses', 1)
  room = room - (value and #value or 0)
  table.insert(found, value)
end
return found
