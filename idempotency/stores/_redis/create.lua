-- KEYS: record, index. ARGV: most, version, data, ttl, due, check. Returns the time if it wrote.
-- If the name is taken it returns what get.lua does. It reads first, so a Redis that is full still serves what it has.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local size = size_over(ARGV[1])
if size then
  if redis.call('GETRANGE', KEYS[1], 0, 7) ~= ARGV[2] then
    return {size}
  end
else
  local found = redis.call('GET', KEYS[1])
  if found and string.sub(found, 1, 8) ~= ARGV[2] then
    return {now, found}
  end
end
-- A repeat writes again, because WAIT covers only real writes of its own connection.
local value = ARGV[2] .. struct.pack('>I6', now) .. ARGV[3]
if ARGV[6] ~= '' then
  -- No handler may run on a server that would refuse its result. So try the commands of the other scripts, in forms
  -- that change nothing while the name is free. SET is the first write, so that a Redis that is full refuses the claim.
  for _, command in ipairs({
    {'GETRANGE', KEYS[1], 0, 0},
    {'SET', KEYS[1], value, 'XX', 'KEEPTTL'},
    {'ZADD', KEYS[2], 'XX', 0, ''},
    {'ZREM', KEYS[2], ''},
    {'DEL', KEYS[1]},
  }) do
    local reply = redis.pcall(unpack(command))
    if type(reply) == 'table' and reply.err then
      return redis.error_reply('UNFIT ' .. command[1] .. ': ' .. reply.err)
    end
  end
end
if ARGV[4] == '' or ARGV[4] == '-1' then
  redis.call('SET', KEYS[1], value)
else
  redis.call('SET', KEYS[1], value, 'PX', ARGV[4])
end
if ARGV[5] ~= '' then
  redis.call('ZADD', KEYS[2], now + ARGV[5], string.sub(KEYS[1], -32))
end
return now
