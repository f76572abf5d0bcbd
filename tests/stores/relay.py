"""A proxy in front of a real Redis that understands commands, to count them and to act as other servers do."""

import asyncio
import contextlib

import hiredis

HANG_UP, SILENCE, LOSE_REPLY = object(), object(), object()


class Relay:
    """`rule(command)` gives None to pass the command on, one of the constants above, or a command to send instead."""

    def __init__(self, server, rule=lambda command: None):
        self.rule = rule
        self.flowing = asyncio.Event()
        self.flowing.set()
        self._port = server.port
        self._tasks = set()
        self.reset()

    def reset(self):
        self.commands = []
        self.reply_bytes = 0

    def count(self, name):
        return sum(command[0] == name.encode() for command in self.commands)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self._port)
            parser, action = hiredis.Reader(), None

            async def pass_replies():
                with contextlib.suppress(OSError):
                    while (data := await from_redis.read(2**20)) and action is not LOSE_REPLY:
                        await self.flowing.wait()
                        self.reply_bytes += len(data)
                        writer.write(data)
                writer.close()

            self._tasks.add(asyncio.create_task(pass_replies()))
            with contextlib.closing(to_redis):
                while data := await reader.read(2**20):
                    parser.feed(data)
                    while command := parser.gets():
                        self.commands.append(command)
                        action = self.rule(command)
                        if action is HANG_UP:
                            return
                        if action is not SILENCE:
                            to_redis.write(hiredis.pack_command(tuple(action if type(action) is list else command)))


def refusal(text):
    """A command that Redis answers with this error."""
    return ["EVAL", "return {err = ARGV[1]}", 0, text]
