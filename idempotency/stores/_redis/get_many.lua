-- KEYS: index, then records of its shard. Returns {time, value, value, ...}, with nil for a record that is absent.
-- It stops after a megabyte, so that large records don't hold Redis up. The caller then asks for the rest.
local time = redis.call('TIME')
local reply, size = {time[1] * 1000 + math.floor(time[2] / 1000)}, 0
for i = 2, #KEYS do
  local value = redis.call('GET', KEYS[i])
  reply[i] = value
  if value then
    size = size + #value
    if size > 1048576 then
      break
    end
  else
    -- Expiry leaves the index entry behind. A read-only replica refuses this, and may.
    redis.pcall('ZREM', KEYS[1], string.sub(KEYS[i], -32))
  end
end
return reply
