"""An ordinary MCP server on the official SDK: mcp_server.py HOST PORT"""

import sys

from mcp.server import MCPServer
from mcp.server.transport_security import TransportSecuritySettings

server = MCPServer("crm")


@server.tool()
def search(query: str) -> str:
    """Finds customers."""
    return f"found {query}"


@server.tool()
def export() -> str:
    """Gives every customer."""
    return "everything"


server.run(
    "streamable-http",
    host=sys.argv[1],
    port=int(sys.argv[2]),
    transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
)
