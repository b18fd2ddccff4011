// Keeps the user's token, and signs them in at the identity provider.
// The token goes in a header and never in a cookie, so no other site can act with it.

const [TOKEN, RENEWAL, BEGUN, TRIED] = ["token", "renewal", "login", "tried"].map((name) => `nexus.${name}`);
const EARLY_SECONDS = 60;
const ANSWER_SECONDS = 15;

let renewing = null;

export const token = {
  get: () => sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN),
  keep: (value, isForGood) => (isForGood ? localStorage : sessionStorage).setItem(TOKEN, value),
  isShared: () => sessionStorage.getItem(TOKEN) === null,
  forget() {
    for (const storage of [sessionStorage, localStorage]) for (const key of [TOKEN, RENEWAL]) storage.removeItem(key);
  },
};

/** Resolves to the token, which is renewed first if it is about to expire. Requests share one renewal. */
export async function currentToken() {
  const renewal = JSON.parse(sessionStorage.getItem(RENEWAL));
  if (renewal && Date.now() > renewal.at) {
    renewing ??= renew(renewal.refreshToken);
    await renewing;
    renewing = null;
  }
  return token.get();
}

/** Resolves to a function that goes to the provider, or to null if the server signs nobody in. */
export async function providerLogin() {
  try {
    const begun = await call("login", { redirectUri: location.origin + location.pathname });
    return () => {
      sessionStorage.setItem(BEGUN, JSON.stringify({ ...begun, hash: location.hash }));
      stopRedirecting();
      location.assign(begun.url);
    };
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

/** A user who has signed out, or has come back without signing in, is not sent to the provider unasked. */
export const mayRedirect = () => !sessionStorage.getItem(TRIED);
export const stopRedirecting = () => sessionStorage.setItem(TRIED, "true");

/** Finishes a sign-in, if the provider has just sent the user back. */
export async function finishLogin() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("code") && !answer.has("error")) return;
  const begun = JSON.parse(sessionStorage.getItem(BEGUN));
  sessionStorage.removeItem(BEGUN);
  stopRedirecting();
  history.replaceState(null, "", location.pathname + (begun?.hash ?? ""));
  if (begun && answer.has("error")) throw new Error(`The identity provider refused: ${answer.get("error_description") ?? answer.get("error")}`);
  if (!begun || answer.get("state") !== begun.state) throw new Error("That sign-in was not begun in this tab. Sign in again.");
  const { verifier, nonce, redirectUri } = begun;
  keep(await call("login/token", { code: answer.get("code"), verifier, nonce, redirectUri }));
}

/** Notes that signing in has worked, so that the user is sent to the provider again when the session expires. */
export const noteSignedIn = () => sessionStorage.removeItem(TRIED);

async function renew(refreshToken) {
  try {
    keep(await call("login/refresh", { refreshToken }));
  } catch (error) {
    // During an outage the old token is used for as long as it lasts.
    if (error.status === 401 || error.status === 403) token.forget();
  }
}

function keep({ token: value, expiresIn, refreshToken }) {
  sessionStorage.removeItem(RENEWAL);
  token.keep(value, false);
  const at = Date.now() + 1000 * (expiresIn - Math.min(EARLY_SECONDS, expiresIn / 2));
  if (refreshToken) sessionStorage.setItem(RENEWAL, JSON.stringify({ refreshToken, at }));
}

async function call(path, body) {
  const options = { method: "POST", body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(`api/v1/${path}`, { ...options, signal: AbortSignal.timeout(1000 * ANSWER_SECONDS) });
  const answer = await response.json().catch(() => ({}));
  if (response.ok) return answer;
  throw Object.assign(new Error(answer.detail ?? `The server answered ${response.status}.`), { status: response.status });
}
