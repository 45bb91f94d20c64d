"""A bounded load on a server: concurrent clients, some with invalid images, while `/health` is polled."""

import asyncio
import struct
import time
import zlib
from dataclasses import dataclass, field

import httpx2


@dataclass(frozen=True)
class Case:
    name: str
    content: bytes
    status: int
    expected: object
    """The response's JSON if `status` is 200, and otherwise a part of its message."""


@dataclass
class LoadResult:
    seconds: float = 0
    responses: list = field(default_factory=list)
    """Each request's case, response and latency in seconds, in order of completion."""
    health_latencies: list = field(default_factory=list)


def make_png_header(width, height):
    """Return a PNG file that declares this size, and has no pixel data."""

    def make_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + make_chunk(header) + make_chunk(b"IDAT")


def make_invalid_cases(valid_content, max_megabytes):
    return [
        Case("truncated", valid_content[: len(valid_content) * 2 // 3], 400, "Cannot read the image"),
        Case("not an image", b"name,count\n", 415, "not a JPEG"),
        Case("too many pixels", make_png_header(20_000, 20_000), 413, "--max-megapixels"),
        Case("too many bytes", valid_content.ljust(max_megabytes * 10**6 + 1), 413, "--max-megabytes"),
    ]


def run_load(url, cases, client_count, on_health=lambda completed_count: None):
    """Send each case once. Each client has its own connection, and sends its next request after a response."""
    result = LoadResult()
    pending_cases = iter(cases)

    async def send_cases(client):
        for case in pending_cases:
            start = time.perf_counter()
            response = await client.post("/detect", content=case.content)
            result.responses.append((case, response, time.perf_counter() - start))

    async def poll_health(client):
        while len(result.responses) < len(cases):
            start = time.perf_counter()
            (await client.get("/health")).raise_for_status()
            result.health_latencies.append(time.perf_counter() - start)
            on_health(len(result.responses))
            await asyncio.sleep(0.1)

    async def run_clients():
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
        async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=600, limits=limits) as client:
            health = asyncio.create_task(poll_health(client))
            start = time.perf_counter()
            await asyncio.gather(*(send_cases(client) for _ in range(client_count)))
            result.seconds = time.perf_counter() - start
            await health

    asyncio.run(run_clients())
    return result


def check_responses(result):
    for case, response, _ in result.responses:
        assert response.status_code == case.status, (case.name, response.text)
        if case.status == 200:
            assert response.json() == case.expected, case.name
        else:
            assert case.expected in response.json()["detail"], (case.name, response.text)
