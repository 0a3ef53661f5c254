// Every page works without this, charts aside. It adds the theme switch and refreshing, and says
// when the page can no longer be trusted.
const REFRESH_MS = 5000;
const REFRESH_TIMEOUT_MS = 20000;
const STATUS_MS = 2000;
const STATUS_TIMEOUT_MS = 4000;

document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  document.dispatchEvent(new Event("stepwatch:theme"));
  localStorage.setItem("theme", root.dataset.theme);
});

// Arrow keys change a closed list at every press, so they must not send its form.
let byKeyboard = false;
document.addEventListener("pointerdown", () => (byKeyboard = false));
document.addEventListener("change", (event) => {
  if (event.target.matches("[data-submit]") && !byKeyboard) event.target.form.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  byKeyboard = true;
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

// On a page with [data-refresh], each [data-live] part is replaced by its fresh self, unless the
// reader is working in it.
function replace(part, fresh) {
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const selection = getSelection();
  const selecting = !selection.isCollapsed && selection.containsNode(part, true);
  const busy = selecting || part.querySelector("details[open]") || (focused && !focused.href);
  if (busy || !fresh || fresh.innerHTML === part.innerHTML) return;
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  part.replaceChildren(...fresh.childNodes);
  part.querySelectorAll(".scroll").forEach((box, index) => (box.scrollLeft = scrolled[index] ?? 0));
  const same = [...part.querySelectorAll("a")].find((link) => link.href === focused?.href);
  same?.focus({ preventScroll: true });
}

// A paused server accepts a request and never answers it, so every request has a deadline.
async function ask(url, timeoutMs) {
  try {
    const answer = await fetch(url, { redirect: "manual", signal: AbortSignal.timeout(timeoutMs) });
    if (answer.type === "opaqueredirect") return { isRedirected: true };
    return answer.ok ? { text: await answer.text() } : {};
  } catch {
    return {};
  }
}

// Runs the task while the tab is visible, and at once when the reader comes back to it.
async function repeat(task, pauseMs) {
  let wake;
  document.addEventListener("visibilitychange", () => wake());
  for (;;) {
    await new Promise((resolve) => setTimeout((wake = resolve), pauseMs));
    if (!document.hidden) await task().catch(reportError);
  }
}

// The header's problem comes first, since it would explain the page's.
const problems = { server: "", page: "" };
function report(kind, text) {
  problems[kind] = text;
  const notice = document.getElementById("offline");
  const shown = problems.server || problems.page;
  // A screen reader would read it out again at every change.
  if (notice.textContent !== shown) notice.textContent = shown;
  notice.hidden = !shown;
}

const ingestStatus = document.getElementById("ingest");
let answeredAt = new Date();
let refreshedAt = new Date();

function describe(moment) {
  const isToday = moment.toDateString() === new Date().toDateString();
  return isToday ? moment.toLocaleTimeString() : moment.toLocaleString();
}

function loseStatus(label, reason) {
  const badge = Object.assign(document.createElement("span"), { className: "badge bad" });
  badge.textContent = label;
  ingestStatus.replaceChildren(badge);
  report("server", reason);
}

async function checkServer() {
  const { text, isRedirected } = await ask(ingestStatus.dataset.url, STATUS_TIMEOUT_MS);
  if (isRedirected) {
    loseStatus("Logged out", "Your session has ended. You will be asked to log in when you go on.");
  } else if (text === undefined) {
    const silence = `The server has not answered since ${describe(answeredAt)}`;
    loseStatus("No answer from the server", `${silence}, so this page may be out of date.`);
  } else {
    answeredAt = new Date();
    ingestStatus.innerHTML = text;
    report("server", "");
  }
}

async function refresh() {
  if (!document.querySelector("[data-refresh]")) return report("page", "");
  const asked = location.href;
  const { text, isRedirected } = await ask(asked, REFRESH_TIMEOUT_MS);
  if (isRedirected) return location.reload();
  if (text === undefined) {
    // Such a page already says that its shard is down.
    if (document.querySelector("[data-waiting]")) return;
    return report("page", `This page could not be refreshed. It is from ${describe(refreshedAt)}.`);
  }
  // A zoom changes the address, and this answer is then for another view.
  if (asked !== location.href) return;
  refreshedAt = new Date();
  report("page", "");
  const page = new DOMParser().parseFromString(text, "text/html");
  const parts = document.querySelectorAll("[data-live]");
  if (parts.length !== page.querySelectorAll("[data-live]").length) return location.reload();
  parts.forEach((part) => replace(part, page.getElementById(part.id)));
  document.dispatchEvent(new Event("stepwatch:refresh"));
}

if (ingestStatus) repeat(checkServer, STATUS_MS);
repeat(refresh, REFRESH_MS);
