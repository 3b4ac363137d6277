"""Stands between a client and a server on loopback, and holds each request back."""

import asyncio
import contextlib
import re
import threading

_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE) \S+ HTTP/1")


@contextlib.contextmanager
def delaying(url, hold):
    """Give a URL for the same server. `hold` is awaited with the first line of each request."""
    host, port = url.removeprefix("http://").split(":")

    async def forward(reader, writer, are_requests):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while chunk := await reader.read(2**22):
                if are_requests and (line := _REQUEST.match(chunk)):
                    await hold(line[0].decode())
                writer.write(chunk)
                await writer.drain()

    async def connected(requests, to_client):
        replies, to_server = await asyncio.open_connection(host, port, limit=2**22)
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(
                forward(requests, to_server, True), forward(replies, to_client, False)
            )

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        proxy = runner.run(asyncio.start_server(connected, "127.0.0.1", 0))
        loop = runner.get_loop()
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        try:
            yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            proxy.close()
