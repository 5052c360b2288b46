// The reference server `server-everything`. Its own launcher would listen on every interface.

// @ts-expect-error: the package has no types.
import { createServer } from "@modelcontextprotocol/server-everything/dist/server/index.js";
import { host } from "./mcp_host.ts";

await host(() => createServer().server);
