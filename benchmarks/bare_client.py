"""The least that an httpx client can do: bare_client.py URL TENANTS REQUESTS TOKENS"""

import asyncio
import json
import sys

import httpx

LINE = "The daily menu is apple river stone cloud paper lemon.\n"  # 12 tokens
NO_REUSE = httpx.Limits(max_keepalive_connections=0)  # a connection for each request, as canary has


async def main(url, tenants, requests, tokens):
    jobs, tls = iter(range(requests)), httpx.create_ssl_context()

    async def tenant():
        async with httpx.AsyncClient(verify=tls, timeout=None, limits=NO_REUSE) as client:
            for _ in jobs:
                body = {"messages": [{"role": "user", "content": LINE * (tokens // 12)}]}
                async with client.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
                    async for line in reply.aiter_lines():
                        if line.startswith("data: {"):
                            json.loads(line[6:])

    await asyncio.gather(*(tenant() for _ in range(tenants)))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], *map(int, sys.argv[2:])))
