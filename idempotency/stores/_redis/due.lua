-- KEYS: index. ARGV: count, within, and optionally a cursor's time and name. Returns {name, time, name, time, ...}.
-- It reads by rank alone, because Redis 6.0 has no ZRANGE BYSCORE, and no range by score can start among equal times.
local cursor_time, cursor_name = tonumber(ARGV[3]), ARGV[4]

-- Whether the entry of this rank exists, and is the cursor or comes before it.
local function passed(rank)
  local entry = redis.call('ZRANGE', KEYS[1], rank, rank, 'WITHSCORES')
  if not entry[1] then
    return false
  elseif tonumber(entry[2]) ~= cursor_time then
    return tonumber(entry[2]) < cursor_time
  end
  for i = 1, #entry[1] do -- Lua's own comparison of strings follows the server's locale.
    local ours, theirs = string.byte(entry[1], i), string.byte(cursor_name, i) or -1
    if ours ~= theirs then
      return ours < theirs
    end
  end
  return true
end

local first = 0
if cursor_time then
  local step = 1
  while passed(first + step - 1) do
    first, step = first + step, step * 2
  end
  while step > 1 do
    step = step / 2
    if passed(first + step - 1) then
      first = first + step
    end
  end
end

local entries = redis.call('ZRANGE', KEYS[1], first, first + ARGV[1] - 1, 'WITHSCORES')
if ARGV[2] ~= '' and entries[1] then
  local time = redis.call('TIME')
  local latest = time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[2]
  while entries[1] and tonumber(entries[#entries]) > latest do
    table.remove(entries)
    table.remove(entries)
  end
end
return entries
