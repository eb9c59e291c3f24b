-- Counts the runs of calls that had no guard but a closed breaker.
-- Runs after breaker.lua.
return count_runs(KEYS[1], ARGV[1])
