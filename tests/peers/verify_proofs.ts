// Judges requests with oauth4webapi: a line of headers in, and "valid" or the cause out.

import { createInterface } from "node:readline";
import * as oauth from "oauth4webapi";

interface Setting {
  issuer: string;
  key: oauth.JWK;
  url: string;
  now: number;
}

const { issuer, key, url, now }: Setting = JSON.parse(process.argv[2] ?? "");
// The gate's clock stands still too, so that the edges of a window can be compared.
Date.now = () => now * 1000;

const server: oauth.AuthorizationServer = { issuer, jwks_uri: `${issuer}/keys` };
const options = { [oauth.customFetch]: async () => Response.json({ keys: [key] }) };

for await (const line of createInterface(process.stdin)) {
  const request = new Request(url, { method: "POST", headers: JSON.parse(line) });
  const verdict = await oauth.validateJwtAccessToken(server, request, url, options).then(
    () => "valid",
    (error: unknown) => String(error),
  );
  console.log(JSON.stringify(verdict));
}
