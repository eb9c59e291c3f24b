// An OAuth provider that demands PKCE, and ends a grant whose refresh token is used twice.
// Arguments: the port, and the client's redirect address.
import { createServer } from "node:http";
import process from "node:process";
import Provider from "oidc-provider";

const [port, redirectUri] = process.argv.slice(2);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{
    client_id: "toolbus",
    client_secret: "a secret: of the +client",
    redirect_uris: [redirectUri],
    grant_types: ["authorization_code", "refresh_token", "client_credentials"],
  }],
  features: { clientCredentials: { enabled: true } },
  pkce: { required: () => true },
  issueRefreshToken: () => true,
  expiresWithSession: () => false,
  rotateRefreshToken: true,
});
const grants = [];
provider.on("grant.success", (context) => grants.push(context.oidc.params.grant_type));
provider.on("grant.error", (context, error) => grants.push(error.error));
const accessTokens = [];
provider.on("access_token.saved", (token) => accessTokens.push(token));

const routes = {
  "/grants": () => grants,
  "/expire": async () => (await Promise.all(accessTokens.splice(0).map((token) => token.destroy()))).length,
  "/client": async (request) => (await provider.ClientCredentials.find(request.headers.authorization.slice(7)))?.clientId,
};
const serveProvider = provider.callback();
createServer(async (request, response) => {
  const route = routes[request.url];
  if (!route) return serveProvider(request, response);
  response.setHeader("content-type", "application/json").end(JSON.stringify(await route(request)));
}).listen(port, "127.0.0.1");
