// A server with the tools, resources and prompts that the MCP conformance suite calls by name.

import { setTimeout as sleep } from "node:timers/promises";
import { completable } from "@modelcontextprotocol/sdk/server/completable.js";
import { McpServer, ResourceTemplate } from "@modelcontextprotocol/sdk/server/mcp.js";
import {
  type ContentBlock,
  type ElicitRequestFormParams,
  type RequestId,
  SubscribeRequestSchema,
  UnsubscribeRequestSchema,
} from "@modelcontextprotocol/sdk/types.js";
import { z } from "zod";
import { host } from "./mcp_host.ts";

type Fields = ElicitRequestFormParams["requestedSchema"]["properties"];

const text = (text: string): ContentBlock => ({ type: "text", text });
const said = (value: unknown) => ({ content: [text(JSON.stringify(value))] });
const embedded = (uri: string): ContentBlock => ({
  type: "resource",
  resource: { uri, mimeType: "text/plain", text: "embedded" },
});
const BYTES = btoa("no check decodes this");
const IMAGE: ContentBlock = { type: "image", mimeType: "image/png", data: BYTES };

const CONTENTS: Record<string, ContentBlock[]> = {
  test_simple_text: [text("simple")],
  test_image_content: [IMAGE],
  test_audio_content: [{ type: "audio", mimeType: "audio/wav", data: BYTES }],
  test_embedded_resource: [embedded("test://embedded-resource")],
  test_multiple_content_types: [text("mixed"), IMAGE, embedded("test://mixed-content-resource")],
};

const OPTIONS = ["option1", "option2"];
const TITLED = ["value1", "value2"].map((value) => ({ const: value, title: value.toUpperCase() }));
const FORMS: Record<string, Fields> = {
  test_elicitation: { username: { type: "string" }, email: { type: "string" } },
  test_elicitation_sep1034_defaults: {
    name: { type: "string", default: "John Doe" },
    age: { type: "integer", default: 30 },
    score: { type: "number", default: 95.5 },
    status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
    verified: { type: "boolean", default: true },
  },
  test_elicitation_sep1330_enums: {
    untitledSingle: { type: "string", enum: OPTIONS },
    titledSingle: { type: "string", oneOf: TITLED },
    legacyEnum: { type: "string", enum: ["opt1", "opt2"], enumNames: ["One", "Two"] },
    untitledMulti: { type: "array", items: { type: "string", enum: OPTIONS } },
    titledMulti: { type: "array", items: { anyOf: TITLED } },
  },
};

/** The suite wants a description on everything that is listed. */
const described = { description: "For the conformance suite" };

function addTools(mcp: McpServer): void {
  const within = ({ requestId }: { requestId: RequestId }) => ({ relatedRequestId: requestId });
  for (const [name, content] of Object.entries(CONTENTS)) {
    mcp.registerTool(name, described, () => ({ content }));
  }
  for (const [name, properties] of Object.entries(FORMS)) {
    const form = { message: name, requestedSchema: { type: "object" as const, properties } };
    mcp.registerTool(name, described, async (call) =>
      said(await mcp.server.elicitInput(form, within(call))),
    );
  }
  const inputSchema = z.strictObject({ name: z.string() }).meta({
    $schema: "https://json-schema.org/draft/2020-12/schema",
    $defs: { address: { type: "object" } },
  });
  mcp.registerTool("json_schema_2020_12_tool", { ...described, inputSchema }, said);
  mcp.registerTool("test_error_handling", described, () => ({ ...said("no"), isError: true }));
  mcp.registerTool("test_tool_with_logging", described, async (call) => {
    for (const data of ["first", "second", "third"]) {
      const params = { level: "info" as const, data };
      await call.sendNotification({ method: "notifications/message", params });
    }
    return said("logged");
  });
  mcp.registerTool("test_tool_with_progress", described, async (call) => {
    for (const progress of [0, 50, 100]) {
      const params = { progressToken: call._meta?.progressToken ?? 0, progress, total: 100 };
      await call.sendNotification({ method: "notifications/progress", params });
      await sleep(50);
    }
    return said("done");
  });
  mcp.registerTool("test_sampling", described, async (call) => {
    const messages = [{ role: "user" as const, content: { type: "text" as const, text: "Hello" } }];
    return said(await mcp.server.createMessage({ messages, maxTokens: 100 }, within(call)));
  });
  mcp.registerTool("test_reconnection", described, async (call) => {
    call.closeSSEStream?.();
    await sleep(100);
    return said("resumed");
  });
}

function addResources(mcp: McpServer): void {
  const read = (body: { text: string } | { blob: string }) => (uri: URL) => ({
    contents: [{ uri: uri.href, mimeType: "text/plain", ...body }],
  });
  mcp.registerResource("text", "test://static-text", described, read({ text: "static" }));
  mcp.registerResource("binary", "test://static-binary", described, read({ blob: BYTES }));
  mcp.registerResource("watched", "test://watched-resource", described, read({ text: "watched" }));
  const template = new ResourceTemplate("test://template/{id}/data", { list: undefined });
  mcp.registerResource("template", template, described, (uri) => read({ text: uri.href })(uri));
  mcp.server.setRequestHandler(SubscribeRequestSchema, () => ({}));
  mcp.server.setRequestHandler(UnsubscribeRequestSchema, () => ({}));
}

function addPrompts(mcp: McpServer): void {
  const prompt = (...parts: ContentBlock[]) => ({
    messages: parts.map((content) => ({ role: "user" as const, content })),
  });
  mcp.registerPrompt("test_simple_prompt", described, () => prompt(text("simple")));
  mcp.registerPrompt("test_prompt_with_image", described, () => prompt(IMAGE, text("image")));
  const arg1 = completable(z.string(), (start) => [`${start}1`]);
  mcp.registerPrompt(
    "test_prompt_with_arguments",
    { ...described, argsSchema: { arg1, arg2: z.string() } },
    (given) => prompt(text(JSON.stringify(given))),
  );
  mcp.registerPrompt(
    "test_prompt_with_embedded_resource",
    { ...described, argsSchema: { resourceUri: z.string() } },
    ({ resourceUri }) => prompt(embedded(resourceUri)),
  );
}

await host(() => {
  const capabilities = { logging: {}, resources: { subscribe: true } };
  const mcp = new McpServer({ name: "conformance", version: "1.0.0" }, { capabilities });
  for (const add of [addTools, addResources, addPrompts]) add(mcp);
  return mcp;
});
