// Chooses the page for an address, and signs the user in.

import { ApiError, get, isLasting, sleep } from "./api.js";
import { h } from "./dom.js";
import { queueList, shardList } from "./fleet.js";
import { overview } from "./overview.js";
import { Page, notify, showOutage } from "./page.js";
import { problems } from "./parts.js";
import { runPage } from "./run.js";
import { runnerList } from "./runners.js";
import { runList } from "./runs.js";
import { scheduleList, schedulePage } from "./schedules.js";
import { finishLogin, mayRedirect, noteSignedIn, providerLogin, stopRedirecting, token } from "./session.js";
import { sweepList, sweepPage } from "./sweeps.js";
import { changeList, usagePage } from "./teams.js";
import { templateList, templatePage } from "./templates.js";

// Each section has a page for its list, and a page for one item.
/** @type {Map<string, ((page: Page, item: string) => Promise<void>)[]>} */
const PAGES = new Map([
  ["", [overview]],
  ["runs", [runList, runPage]],
  ["sweeps", [sweepList, sweepPage]],
  ["schedules", [scheduleList, schedulePage]],
  ["runners", [runnerList]],
  ["queues", [queueList]],
  ["shards", [shardList]],
  ["usage", [usagePage]],
  ["changes", [changeList]],
  ["templates", [templateList, templatePage]],
]);
const TITLES = { 0: "The server cannot be reached", 400: "This address is not valid", 403: "You may not see this", 404: "Not found" };

const OUTAGES = [0, 502, 503, 504];

const IDENTITY_MILLISECONDS = 5000;
const RETRY_MILLISECONDS = 2000;

let visit = new AbortController();
/** @type {Api.Identity} */
let user = null;

async function open() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [, section = "", item, query] = location.hash.match(/^#\/?([^/?]*)\/?([^?]*)\??(.*)/s) ?? [];
  const [root, focusedId] = [h("main.stack", { tabindex: -1 }), document.activeElement.id];
  const onFailure = async (error) => {
    if (signal.aborted) return;
    // A caller without any role is refused even its own name.
    const needsSignIn = error.status === 401 || (error.status === 403 && !user);
    const main = needsSignIn ? await signInPage(token.get() && error.message, error.hasLogin || error.status === 403, error.status === 403) : failurePage(error);
    if (!main || signal.aborted) return;
    visit.abort(); // This closes the page's dialogs, and stops its refreshing.
    present(main);
    if (OUTAGES.includes(error.status)) openWhenBack();
  };
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.getAttribute("href") === `#/${section}` ? "page" : null;
  document.querySelector("main").ariaBusy = "true";
  notify("");
  try {
    user = null;
    user = await get("me", signal);
    showAccount();
    noteSignedIn();
    const draw = PAGES.get(section)?.[item ? 1 : 0];
    if (!draw || (item && !/^\w[\w.-]*$/.test(item))) throw new ApiError("The console has no such page.", 404);
    await draw(new Page(root, new URLSearchParams(query), user, signal, onFailure), item);
    if (!signal.aborted) present(root, focusedId);
    watchIdentity(signal, onFailure);
  } catch (error) {
    onFailure(error);
  }
}

async function openWhenBack() {
  visit = new AbortController();
  const { signal } = visit;
  while (!signal.aborted) {
    await sleep(RETRY_MILLISECONDS, signal);
    if ((await get("me", signal).then(() => true, isLasting)) && !signal.aborted) open();
  }
}

/** Ignores the second click of a double click, because the first may have put another button or page under the pointer. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("a, button:not(.repeats)")) return;
  event.preventDefault();
  event.stopPropagation();
}

/** Notices when the token is revoked or loses a role, even if the open page makes no requests. */
async function watchIdentity(signal, onFailure) {
  while (!signal.aborted) {
    await sleep(IDENTITY_MILLISECONDS, signal);
    try {
      if (!document.hidden && JSON.stringify(await get("me", signal)) !== JSON.stringify(user)) open();
    } catch (error) {
      if (signal.aborted || !isLasting(error)) continue;
      user = null;
      onFailure(error);
    }
  }
}

/** Shows the new page. The focus goes to it, or stays in the field that led to it. */
function present(main, focusedId) {
  const isFirst = document.activeElement === document.body && !document.querySelector("main h1");
  document.querySelector("main").replaceWith(main);
  showOutage();
  const field = main.querySelector("[autofocus]") ?? (focusedId && document.getElementById(focusedId));
  if (field || !isFirst) (field || main).focus({ preventScroll: true });
}

function failurePage(error) {
  const title = TITLES[error.status] ?? "Something went wrong";
  document.title = `${title} · Nexus`;
  const ways = h("div.actions", h("button", { onclick: open }, "Try again"), h("a.choice", { href: "#/" }, "Overview"));
  return h("main", { tabindex: -1 }, h("div.empty", { role: "alert" }, h("h1", title), h("p", error.message), ways));
}

/** Resolves to null if the user is sent on to the identity provider. */
async function signInPage(refusal, hasLogin, hasNoRole = false) {
  signOut();
  const causes = refusal ? [refusal] : [];
  const goToProvider = hasLogin && (await providerLogin().catch((error) => void causes.push(error.message)));
  if (goToProvider && mayRedirect() && !hasNoRole) return goToProvider() ?? null;
  document.title = "Sign in · Nexus";
  const input = h("input", { type: "password", required: true, autofocus: !goToProvider, autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*" });
  const remember = h("input", { type: "checkbox" });
  const onsubmit = (event) => {
    event.preventDefault();
    stopRedirecting();
    token.keep(input.value.trim(), remember.checked);
    open();
  };
  const hint = h("small", "One from ", h("code", "nexus token create"), ", or a JWT from your identity provider.");
  return h(
    "main",
    { tabindex: -1 },
    h(
      "form.card.sign-in",
      { onsubmit },
      h("h1", "Sign in"),
      causes.length > 0 && h("div", { role: "alert" }, problems(causes)),
      goToProvider && h("button.primary", { type: "button", onclick: goToProvider, autofocus: true }, "Use your organisation's account"),
      h("label", "Token", input, hint),
      h("label.switch", remember, "Stay signed in on this device"),
      h(goToProvider ? "button" : "button.primary", "Sign in"),
    ),
  );
}

function signOut() {
  token.forget();
  user = null;
  showAccount();
}

function showAccount() {
  const onclick = () => {
    signOut();
    stopRedirecting();
    open();
  };
  const leave = h("button.quiet", { onclick }, "Sign out");
  const roles = [...new Set(user?.grants.map((grant) => grant.role))].join(", ");
  document.getElementById("to-changes").hidden = !user?.grants.some((grant) => grant.role === "operator" && !grant.algorithms && !grant.queues);
  document.getElementById("account").replaceChildren(...(user?.name ? [h("span", `${user.name} (${roles})`), leave] : []));
}

document.getElementById("skip").onclick = () => document.querySelector("main").focus();
// Another tab has changed the token that is kept on this device, and this tab has none of its own.
addEventListener("storage", () => token.isShared() && open());
addEventListener("click", ignoreSecondClick, true);
addEventListener("hashchange", () => open().then(() => scrollTo(0, 0)));
finishLogin().then(open, async (error) => present(await signInPage(error.message, true)));
