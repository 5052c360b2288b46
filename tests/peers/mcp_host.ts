import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import type { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import {
  type EventStore,
  StreamableHTTPServerTransport,
} from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import type { JSONRPCMessage } from "@modelcontextprotocol/sdk/types.js";
import { listen } from "./listen.ts";

/** Serves one server a session, on the official transport, and prints the address. */
export async function host(newServer: () => Pick<McpServer, "connect">): Promise<void> {
  const sessions = new Map<string, StreamableHTTPServerTransport>();

  async function open(): Promise<StreamableHTTPServerTransport> {
    const transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      eventStore: eventStore(),
      retryInterval: 100,
      onsessioninitialized: (id) => void sessions.set(id, transport),
      onsessionclosed: (id) => void sessions.delete(id),
    });
    await newServer().connect(transport);
    return transport;
  }

  const server = createServer(async (request, response) => {
    if (URL.parse(`http://${request.headers.host}`)?.hostname !== "127.0.0.1") {
      return response.writeHead(403).end();
    }
    const id = request.headers["mcp-session-id"];
    const transport = id === undefined ? await open() : sessions.get(String(id));
    return transport ? transport.handleRequest(request, response) : response.writeHead(404).end();
  });
  // Node would close idle connections after 5 s, racing with a proxy that reuses them.
  server.keepAliveTimeout = 0;
  console.log(await listen(server));
}

/** Lets a client resume a stream with `Last-Event-ID`. */
function eventStore(): EventStore {
  const events: { stream: string; message: JSONRPCMessage }[] = [];
  return {
    storeEvent: async (stream, message) => String(events.push({ stream, message }) - 1),
    async replayEventsAfter(last, { send }) {
      const stream = events[Number(last)]?.stream ?? "";
      for (const [id, event] of events.entries()) {
        if (id > Number(last) && event.stream === stream) await send(String(id), event.message);
      }
      return stream;
    },
  };
}
