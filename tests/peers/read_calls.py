"""Reads MCP requests as a Python server does: a line of hex in, a line of JSON out."""

import json
import sys


def read(body: bytes) -> dict[str, object] | None:
    try:
        message = json.loads(body)
    except ValueError:
        return None
    params = message.get("params", {})
    arguments = params.get("arguments") or {}
    return {
        "id": message.get("id"),
        "method": message.get("method"),
        "name": params.get("name"),
        "uri": params.get("uri"),
        "amount": arguments.get("amount"),
        "kind": arguments.get("kind"),
        "status": arguments.get("task", {}).get("status"),
    }


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(read(bytes.fromhex(line))))
