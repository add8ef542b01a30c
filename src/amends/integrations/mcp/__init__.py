"""MCP: `Amends` for a server's own decorated tools, and the parts of `amends mcp`, the proxy for any other server."""

from amends.adapters import needs_extra

with needs_extra("mcp"):
    from amends.integrations.mcp.extension import Amends

__all__ = ["Amends"]
