-- KEYS: record, and optionally index. ARGV: most. Returns {time, value}, {size} for a value over `most`, or nil.
local size = size_over(ARGV[1])
if size then
  return {size}
end
local value = redis.call('GET', KEYS[1])
if not value then
  -- Expiry leaves the index entry behind. A read-only replica refuses this, and may.
  if KEYS[2] then
    redis.pcall('ZREM', KEYS[2], string.sub(KEYS[1], -32))
  end
  return false
end
local time = redis.call('TIME')
return {time[1] * 1000 + math.floor(time[2] / 1000), value}
