import asyncio
from collections import deque

from sampler.fleet.remote import Outbox
from sampler.messages import stream_reader


def test_two_threads_that_put_at_once_wake_the_reader():
    class Interrupted(deque):
        """As if another thread ran right after the step loop's append."""

        def append(self, message):
            super().append(message)
            if message == ("completion",):
                self.outbox.put("received")

    async def main():
        outbox, reader = Outbox(), stream_reader()
        outbox._messages = Interrupted()
        outbox._messages.outbox, pieces = outbox, aiter(outbox)
        for _ in range(2):
            outbox.put("completion")
            reader.feed(await asyncio.wait_for(anext(pieces), 5))
            assert [name for [name] in reader] == ["completion", "received"]

    asyncio.run(main())
