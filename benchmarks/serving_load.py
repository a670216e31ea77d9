"""A light load client: requests are bytes made in advance, and answers are judged afterwards."""

import asyncio
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)
_MOST_SECONDS = 600
_MEMORY_SAMPLES = 50


@dataclass
class Load:
    seconds: float = 0
    server_cpu: float = 0
    client_cpu: float = 0
    latencies: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)  # The server's resident bytes, at even steps.
    answers: Counter[tuple[int, int, bytes]] = field(default_factory=Counter)  # place, status, body


def http_post(target: str, content_type: str, body: bytes) -> bytes:
    return (
        f"POST {target} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


def send(port: int, server_pid: int, requests: list[bytes], count: int, clients: int) -> Load:
    """Each client keeps one loopback connection, and asks again as soon as it has an answer."""
    load, numbers = Load(), iter(range(count))
    server = psutil.Process(server_pid)
    processes = [server, *server.children(recursive=True)]

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in numbers:
            if number % max(count // _MEMORY_SAMPLES, 1) == 0 or number == count - 1:
                load.memory.append(sum(process.memory_info().rss for process in processes))
            place, started = number % len(requests), time.perf_counter()
            writer.write(requests[place])
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(_LENGTH.search(head)[1]))
            load.latencies.append(time.perf_counter() - started)
            load.answers[place, int(head[9:12]), body] += 1
        writer.close()

    async def all_clients() -> None:
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(clients))), _MOST_SECONDS)

    def clocks() -> list[float]:
        server_cpu = sum(sum(process.cpu_times()[:2]) for process in processes)
        return [time.perf_counter(), server_cpu, time.process_time()]

    before = clocks()
    asyncio.run(all_clients())
    load.seconds, load.server_cpu, load.client_cpu = (
        end - start for start, end in zip(before, clocks(), strict=True)
    )
    return load
