// The MCP conformance suite's own command line, which has no flag for a token.
// With TOKEN in the environment, every request that it makes carries that token.

import { subscribe } from "node:diagnostics_channel";

const token = process.env.TOKEN;
if (token) {
  subscribe("undici:request:create", (message) => {
    const { request } = message as { request: { addHeader(name: string, value: string): void } };
    request.addHeader("authorization", `Bearer ${token}`);
  });
}

// @ts-expect-error: the package has no types.
await import("@modelcontextprotocol/conformance/dist/index.js");
