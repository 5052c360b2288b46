"""Lists and calls tools in one session of the official SDK.

Prints the tools' names, then one line for each call: what the tool said, or the error.
"""

import argparse
import asyncio
import ssl

import httpx2
from mcp import Client, MCPError
from mcp.client.oauth import ClientCredentialsAuth
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("url")
parser.add_argument("tools", nargs="+")
parser.add_argument("--mode", default="auto")
parser.add_argument("--issuer", required=True)
parser.add_argument("--client", required=True)
parser.add_argument("--ca", help="the roots to trust")
parser.add_argument("--identity", help="a client certificate and its key, in one file")
options = parser.parse_args()


def http_client() -> httpx2.AsyncClient:
    tls = ssl.create_default_context(cafile=options.ca)
    if options.identity:
        tls.load_cert_chain(options.identity)
    return httpx2.AsyncClient(verify=tls, trust_env=False, timeout=30)


async def main() -> None:
    http = http_client()
    http.auth = ClientCredentialsAuth(
        options.url,
        issuer=options.issuer,
        client_id=options.client,
        client_secret="secret",
        scopes=[],
        http_client_factory=http_client,
    )
    transport = streamable_http_client(options.url, http_client=http)
    async with http, Client(transport, mode=options.mode) as client:
        print(*(tool.name for tool in (await client.list_tools()).tools))
        for tool in options.tools:
            try:
                result = await client.call_tool(tool, {"query": "Ada"})
                for part in result.content:
                    if isinstance(part, TextContent):
                        print(part.text)
            except MCPError as error:
                print(f"error: {error.message}")


asyncio.run(main())
