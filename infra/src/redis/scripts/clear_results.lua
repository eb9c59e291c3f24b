-- Removes one page of a tool's results. Runs after results.lua.
local tool = ARGV[2]
local cursor = ARGV[3]
if cursor == '0' then
  redis.call('HINCRBY', counts, 'generation:' .. tool, 1)
end
local page = redis.call('ZSCAN', index, cursor, 'MATCH', tool .. ':*', 'COUNT', 500)
local removed = 0
for position = 1, #page[2], 2 do
  removed = removed + remove(page[2][position])
end
return { page[1], removed }
