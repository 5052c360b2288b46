// The official TypeScript MCP client, driven by JSON lines: mcp_client.ts OPTIONS_JSON
//
// It connects, then takes a `Command` from each line of input. The connection and each command get
// one line with `result` or `error`, and with `http`: the exchanges since the last such line.
// Before that line may come {"progress": ...}, or {"elicitation": ...}, which takes the next line of
// input as its answer, such as {"action": "accept"}.

import { createInterface } from "node:readline";
import {
  type AuthProvider,
  Client,
  type ClientCapabilities,
  ClientCredentialsProvider,
  DpopSession,
  type FetchLike,
  type Notification,
  type OAuthClientProvider,
  StreamableHTTPClientTransport,
} from "@modelcontextprotocol/client";
import { z } from "zod";

interface Options {
  url: string;
  /** `legacy` (the default), `auto`, or the revision to insist on, such as `2026-07-28`. */
  mode?: string;
  /** A bearer token. */
  token?: string;
  /** Or client credentials, with which the client finds its own way to a token. */
  oauth?: { issuer: string; client_id: string; client_secret?: string; dpop?: boolean };
  /** Such as {"elicitation": {"url": {}}}. */
  capabilities?: ClientCapabilities;
  headers?: Record<string, string>;
  /** Joins this legacy session, with no handshake. */
  session?: string;
}

type Command =
  | { method: string; params?: Record<string, unknown>; progress?: boolean }
  /** Gives the first notification with this method, once it has come. */
  | { notification: string }
  /** Ends the legacy session. */
  | { end: true };

const options: Options = JSON.parse(process.argv[2] ?? "");
const input = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const print = (line: object): void => console.log(JSON.stringify(line));

async function read<T>(): Promise<T> {
  const { done, value } = await input.next();
  return done ? process.exit() : JSON.parse(value);
}

const exchanges: object[] = [];
const recordingFetch: FetchLike = async (url, init) => {
  const response = await fetch(url, init);
  exchanges.push({
    method: init?.method ?? "GET",
    url: String(url),
    status: response.status,
    reason: response.headers.get("x-toolgate-reason") ?? undefined,
    approval: response.headers.get("x-toolgate-approval") ?? undefined,
  });
  return response;
};

async function credentials(): Promise<AuthProvider | OAuthClientProvider> {
  if (!options.oauth) return { token: async () => options.token };
  const { issuer, client_id, client_secret = "secret", dpop } = options.oauth;
  const provider = new ClientCredentialsProvider({
    clientId: client_id,
    clientSecret: client_secret,
    expectedIssuer: issuer,
  });
  if (!dpop) return provider;
  const session = await DpopSession.create();
  return Object.assign(provider, { dpop: () => session });
}

const { mode = "legacy", capabilities = {} } = options;
const client = new Client(
  { name: "peer", version: "1.0.0" },
  {
    capabilities,
    versionNegotiation: { mode: mode === "legacy" || mode === "auto" ? mode : { pin: mode } },
  },
);
const transport = new StreamableHTTPClientTransport(new URL(options.url), {
  authProvider: await credentials(),
  fetch: recordingFetch,
  requestInit: { headers: options.headers },
  sessionId: options.session,
});

if (capabilities.elicitation) {
  client.setRequestHandler("elicitation/create", ({ params }) => {
    print({ elicitation: params });
    return read();
  });
}

const notifications = new Map<string, PromiseWithResolvers<Notification>>();
const notification = (method: string): PromiseWithResolvers<Notification> =>
  notifications.getOrInsertComputed(method, () => Promise.withResolvers());
client.fallbackNotificationHandler = async (message) =>
  notification(message.method).resolve(message);

function perform(command: Command): Promise<unknown> {
  if ("notification" in command) return notification(command.notification).promise;
  if ("end" in command) return transport.terminateSession();
  const { method, params, progress } = command;
  const onprogress = progress ? (step: object) => print({ progress: step }) : undefined;
  // These go through the client's own checks of the answer, as an application's calls would.
  switch (method) {
    case "tools/list":
      return client.listTools(params);
    case "resources/list":
      return client.listResources(params);
    case "resources/templates/list":
      return client.listResourceTemplates(params);
    case "prompts/list":
      return client.listPrompts(params);
  }
  if (method === "tools/call" && !params?.task) {
    return client.callTool({ name: "", ...params }, { onprogress });
  }
  return client.request({ method, params }, z.looseObject({}), { onprogress });
}

async function report(work: () => Promise<unknown>): Promise<void> {
  let outcome: object;
  try {
    outcome = { result: (await work()) ?? {} };
  } catch (error) {
    const { message, code, status, data } = error as Record<string, unknown>;
    outcome = { error: { message, code, status, data } };
  }
  print({ ...outcome, http: exchanges.splice(0) });
}

await report(async () => {
  await client.connect(transport);
  return { version: client.getNegotiatedProtocolVersion(), session: transport.sessionId };
});
for (;;) {
  const command = await read<Command>();
  await report(() => perform(command));
}
