-- KEYS: record, index. ARGV: version, data, ttl, due, expected version. Returns the time, or nil.
-- A Redis that is full must still take the results of running attempts, and the settling of cases. It lets a script
-- finish once the script has begun to write, so begin with a write that needs no memory and changes nothing.
-- A read-only replica refuses that write, and so never compares against its stale copy.
redis.call('ZREM', KEYS[2], '')
local version = redis.call('GETRANGE', KEYS[1], 0, 7)
if version ~= ARGV[5] and version ~= ARGV[1] then
  return false
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local value = ARGV[1] .. struct.pack('>I6', now) .. ARGV[2]
if ARGV[3] == '' then
  redis.call('SET', KEYS[1], value)
elseif ARGV[3] == '-1' then
  redis.call('SET', KEYS[1], value, 'KEEPTTL')
else
  redis.call('SET', KEYS[1], value, 'PX', ARGV[3])
end
if ARGV[4] == '' then
  redis.call('ZREM', KEYS[2], string.sub(KEYS[1], -32))
else
  redis.call('ZADD', KEYS[2], now + ARGV[4], string.sub(KEYS[1], -32))
end
return now
