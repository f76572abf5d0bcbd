-- For wrk, with one thread. Arguments: first, replay or keyless; the body's file; a prefix for keys.
local threads = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  mode, prefix, sent, correct = args[1], args[3], 0, 0
  body = io.open(args[2], "rb"):read("*a")
  local headers = {["Content-Type"] = "application/json", ["Authorization"] = "Bearer bench"}
  if mode ~= "keyless" then
    headers["Idempotency-Key"] = "@"
  end
  before, after = wrk.format("POST", nil, headers, body):match("^([^@]*)@?(.*)$")
end

function request()
  if mode == "keyless" then
    return before
  end
  sent = sent + 1
  return before .. prefix .. string.format("%012d", mode == "first" and sent or 0) .. after
end

function response(status, headers, answer)
  if status == 201 and answer == body then
    correct = correct + 1
  end
end

function done(summary, latency)
  io.write(string.format('\n{"correct": %d, "all": %d, "seconds": %f, "p50": %d, "p99": %d}\n',
    threads[1]:get("correct"), summary.requests, summary.duration / 1e6, latency:percentile(50), latency:percentile(99)))
end
