// Reads MCP requests as a TypeScript server does: a line of hex in, a line of JSON out.

import { createInterface } from "node:readline";

interface Message {
  id?: unknown;
  method?: string;
  params?: {
    name?: string;
    uri?: string;
    arguments?: { amount?: unknown; kind?: unknown; task?: { status?: unknown } } | null;
  };
}

function read(body: Uint8Array): Record<string, unknown> | null {
  try {
    const { id, method, params }: Message = JSON.parse(new TextDecoder().decode(body));
    const { amount, kind, task } = params?.arguments ?? {};
    return { id, method, name: params?.name, uri: params?.uri, amount, kind, status: task?.status };
  } catch {
    return null;
  }
}

for await (const line of createInterface(process.stdin)) {
  console.log(JSON.stringify(read(Uint8Array.fromHex(line)), (_, value) => value ?? null));
}
