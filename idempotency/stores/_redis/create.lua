-- KEYS: record, index. ARGV: version, data, ttl, due. Returns the time, or {time, value} if the name is taken.
-- It has no shebang and reads first, so a Redis that is full still serves what it has.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local value = redis.call('GET', KEYS[1])
if value and string.sub(value, 1, 8) ~= ARGV[1] then
  return {now, value}
end
-- A repeat writes again, because WAIT covers only real writes of its own connection.
value = ARGV[1] .. struct.pack('>I6', now) .. ARGV[2]
if ARGV[3] == '' or ARGV[3] == '-1' then
  redis.call('SET', KEYS[1], value)
else
  redis.call('SET', KEYS[1], value, 'PX', ARGV[3])
end
if ARGV[4] ~= '' then
  redis.call('ZADD', KEYS[2], now + ARGV[4], string.sub(KEYS[1], -32))
end
return now
