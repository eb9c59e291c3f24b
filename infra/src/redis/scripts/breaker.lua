-- Counts runs in a circuit breaker. The script's last four arguments are the breaker's policy.
local window = tonumber(ARGV[#ARGV - 3])
local min_runs = tonumber(ARGV[#ARGV - 2])
local failure_rate = tonumber(ARGV[#ARGV - 1])
local open_for = tonumber(ARGV[#ARGV])
local day = 86400000

local function open_breaker(breaker)
  local clock = redis.call('TIME')
  local open_until = clock[1] * 1000 + math.floor(clock[2] / 1000) + open_for
  redis.call('DEL', breaker)
  redis.call('HSET', breaker, 'open_until', string.format('%d', open_until))
  redis.call('PEXPIRE', breaker, string.format('%d', open_for + day))
end

-- Runs are written as letters: F for faulty, and h for healthy. Returns the place of the one that
-- opened the breaker, or 0.
local function count_runs(breaker, letters)
  local state = redis.call('HMGET', breaker, 'open_until', 'runs')
  -- A run that began before the breaker opened says nothing about whether it may close.
  if state[1] then
    return 0
  end
  local runs = state[2] or ''
  for place = 1, #letters do
    runs = (runs .. letters:sub(place, place)):sub(-window)
    local _, failures = runs:gsub('F', '')
    if #runs >= min_runs and failures * 100 >= failure_rate * #runs then
      open_breaker(breaker)
      return place
    end
  end
  redis.call('HSET', breaker, 'runs', runs)
  redis.call('PEXPIRE', breaker, day)
  return 0
end
