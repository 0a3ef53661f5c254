// Every page works without this, charts aside. It adds the theme switch and refreshing.
const REFRESH_MS = 5000;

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

async function refresh() {
  if (!document.querySelector("[data-refresh]")) return;
  if (!document.hidden) {
    const answer = await fetch(location.href).catch(() => null);
    if (answer?.redirected) return location.reload();
    document.getElementById("offline").hidden = Boolean(answer?.ok);
    if (answer?.ok) {
      const page = new DOMParser().parseFromString(await answer.text(), "text/html");
      const parts = document.querySelectorAll("[data-live]");
      if (parts.length !== page.querySelectorAll("[data-live]").length) return location.reload();
      parts.forEach((part) => replace(part, page.getElementById(part.id)));
      document.dispatchEvent(new Event("stepwatch:refresh"));
    }
  }
  setTimeout(refresh, REFRESH_MS);
}
setTimeout(refresh, REFRESH_MS);
