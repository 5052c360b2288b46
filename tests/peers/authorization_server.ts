// A real authorization server: authorization_server.ts CONFIG_JSON
// Prints its issuer once it listens.

import { generateKeyPairSync, randomUUID } from "node:crypto";
import * as http from "node:http";
import * as https from "node:https";
import { text } from "node:stream/consumers";
import type { TLSSocket } from "node:tls";
import Provider, { type ClientMetadata, type KoaContextWithOIDC } from "oidc-provider";
import { listen } from "./listen.ts";

type Claims = Record<string, unknown>;

interface Tokens {
  /** `jwt` by default. */
  format?: "jwt" | "opaque";
  /** In seconds; 300 by default. */
  ttl?: number;
}

interface Config extends Tokens {
  /**
   * RFC 7591 metadata, and the `claims` of the client's access tokens. The secret is `secret`
   * unless given. A client with `redirect_uris` gets the code flow beside client credentials.
   */
  clients?: (ClientMetadata & { claims?: Claims })[];
  /** Who can sign in, with no password, and the claims of their ID and access tokens. */
  accounts?: Record<string, Claims>;
  /** Any RFC 8707 resource can be asked for. These differ from the settings above. */
  resources?: Record<string, Tokens>;
  /** For a request that names no resource. */
  default_resource?: string;
  /** The scopes that access tokens can hold. */
  scopes?: string[];
  /** Turns RFC 7591 and 7592 on. `claims` go into the tokens of the clients that register. */
  registration?: { initial_access_token: string; claims?: Claims };
  /** Makes the token endpoint demand a DPoP nonce. */
  require_nonce?: boolean;
  /** PEM text. Serves HTTPS, and asks for the client certificate that RFC 8705 binds to. */
  tls?: { cert: string; key: string };
}

const config: Config = JSON.parse(process.argv[2] ?? "{}");
const accounts = new Map(Object.entries(config.accounts ?? {}));
const clients = config.clients ?? [];
const scopes = config.scopes ?? [];

const server = config.tls
  ? https.createServer({ ...config.tls, requestCert: true, rejectUnauthorized: false })
  : http.createServer();
const issuer = `${config.tls ? "https" : "http"}://${await listen(server)}`;

const signingKey = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
const lifetime = (_: unknown, token: { resourceServer?: { accessTokenTTL?: number } }): number =>
  token.resourceServer?.accessTokenTTL ?? 300;

const provider = new Provider(issuer, {
  jwks: { keys: [signingKey.export({ format: "jwk" })] },
  cookies: { keys: [randomUUID()] },
  clients: clients.map(({ claims: _, ...client }) => ({
    client_secret: "secret",
    grant_types: ["client_credentials", ...(client.redirect_uris ? ["authorization_code"] : [])],
    response_types: client.redirect_uris ? ["code"] : [],
    ...client,
  })),
  scopes: ["openid", "offline_access", "profile", "email", ...scopes],
  claims: { openid: ["sub", ...accounts.values().flatMap(Object.keys)] },
  conformIdTokenClaims: false,
  pkce: { required: () => true },
  ttl: {
    AccessToken: lifetime,
    ClientCredentials: lifetime,
    IdToken: 300,
    Interaction: 600,
    Session: 600,
    Grant: 600,
  },
  findAccount: (_, sub) =>
    accounts.has(sub)
      ? { accountId: sub, claims: () => ({ ...accounts.get(sub), sub }) }
      : undefined,
  extraTokenClaims: (_, token) => {
    const client = clients.find(({ client_id }) => client_id === token.clientId);
    return {
      ...(client ?? config.registration)?.claims,
      ...("accountId" in token ? accounts.get(token.accountId) : undefined),
    };
  },
  loadExistingGrant: grantAll,
  // The stock pages load a font from the internet.
  renderError: (context, error) => {
    context.body = error;
  },
  features: {
    devInteractions: { enabled: false },
    rpInitiatedLogout: { enabled: false },
    clientCredentials: { enabled: true },
    introspection: { enabled: true, allowedPolicy: () => true },
    revocation: { enabled: true },
    registration: {
      enabled: config.registration !== undefined,
      initialAccessToken: config.registration?.initial_access_token ?? false,
    },
    registrationManagement: { enabled: config.registration !== undefined },
    dPoP: {
      enabled: true,
      ...(config.require_nonce && {
        nonceSecret: Buffer.from(crypto.getRandomValues(new Uint8Array(32))),
        requireNonce: () => true,
      }),
    },
    mTLS: {
      enabled: config.tls !== undefined,
      certificateBoundAccessTokens: config.tls !== undefined,
      getCertificate: (context) => (context.socket as TLSSocket).getPeerX509Certificate(),
    },
    resourceIndicators: {
      enabled: true,
      defaultResource: (_context, _client, granted) => granted ?? config.default_resource,
      useGrantedResource: () => true,
      getResourceServerInfo: (_, audience) => {
        const { format = "jwt", ttl = 300 } = { ...config, ...config.resources?.[audience] };
        return {
          audience,
          scope: scopes.join(" "),
          accessTokenFormat: format,
          accessTokenTTL: ttl,
        };
      },
    },
  },
});

/** Whoever signs in agrees to what the client asks, so there is no second page. */
async function grantAll({ oidc }: KoaContextWithOIDC) {
  const grant = new provider.Grant({
    accountId: oidc.account?.accountId,
    clientId: oidc.client?.clientId,
  });
  const asked = [...oidc.requestParamScopes].join(" ");
  grant.addOIDCScope(asked);
  for (const resource of [oidc.params?.resource ?? []].flat()) {
    grant.addResourceScope(String(resource), asked);
  }
  await grant.save();
  return grant;
}

const SIGN_IN = `<!doctype html><html lang="en"><meta charset="utf-8"><title>Sign in</title>
<link rel="icon" href="data:,">
<form method="post"><label>Account <input name="login" autofocus></label>
<button>Sign in</button></form></html>`;

provider.use(async (context, next) => {
  if (!context.path.startsWith("/interaction/")) return next();
  const accountId = new URLSearchParams(await text(context.req)).get("login") ?? "";
  if (!accounts.has(accountId)) {
    context.body = SIGN_IN;
    return;
  }
  const result = { login: { accountId }, consent: {} };
  context.status = 303;
  context.redirect(await provider.interactionResult(context.req, context.res, result));
});
provider.on("server_error", (_, error) => console.error(error));

server.on("request", provider.callback());
console.log(issuer);
