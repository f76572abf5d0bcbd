-- KEYS: record, index. ARGV: expected version. Returns 1 if it deleted, 'free' if there was nothing, or nil.
local version = redis.call('GETRANGE', KEYS[1], 0, 7)
if version ~= '' and version ~= ARGV[1] then
  return false
end
local deleted = redis.call('DEL', KEYS[1])
redis.call('ZREM', KEYS[2], string.sub(KEYS[1], -32))
-- Only an integer waits for replicas. A repeat must not, or withdrawals would pile up while one is away.
return deleted == 1 and 1 or 'free'
