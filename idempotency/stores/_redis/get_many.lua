-- KEYS: index, then records of its shard. ARGV: most. Returns {time, value, value, ...}, with nil for an absent record.
-- It stops after `most` bytes, or before a record that is larger than that, so that large records don't hold Redis up.
-- The caller then asks for the rest.
local time = redis.call('TIME')
local reply, size = {time[1] * 1000 + math.floor(time[2] / 1000)}, 0
for i = 2, #KEYS do
  if redis.call('GETRANGE', KEYS[i], ARGV[1], ARGV[1]) ~= '' then
    break
  end
  local value = redis.call('GET', KEYS[i])
  reply[i] = value
  if value then
    size = size + #value
    if size > tonumber(ARGV[1]) then
      break
    end
  else
    -- Expiry leaves the index entry behind. A read-only replica refuses this, and may.
    redis.pcall('ZREM', KEYS[1], string.sub(KEYS[i], -32))
  end
end
return reply
