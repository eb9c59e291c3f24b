-- Stores statuses, but never over a newer revision. Each key has two arguments: a value that
-- starts with a ten-digit revision, and its lifetime in seconds.
for index, key in ipairs(KEYS) do
  local value = ARGV[2 * index - 1]
  local seconds = ARGV[2 * index]
  local old = redis.call('SET', key, value, 'EX', seconds, 'GET')
  if old and tonumber(old:sub(1, 10)) > tonumber(value:sub(1, 10)) then
    redis.call('SET', key, old, 'EX', seconds)
  end
end
