-- The scripts that return a record start with this function.
-- If the record is over `most` bytes, it returns a size that the record does not exceed. An empty `most` is no limit.
-- It reads single bytes, because STRLEN would be one more command for an ACL to allow.
local function size_over(most)
  local size = tonumber(most)
  if not size or redis.call('GETRANGE', KEYS[1], size, size) == '' then
    return nil
  end
  repeat
    size = size * 2
  until redis.call('GETRANGE', KEYS[1], size, size) == ''
  return size
end
