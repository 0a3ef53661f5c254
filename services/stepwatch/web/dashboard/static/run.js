// Keeps the parts of a run's page in step with its charts.
(() => {
  // What the charts were set up with. It changes when a new run gets its first step, or when the
  // page, left to choose, turns to a new alert.
  const readSetup = () => document.getElementById("setup").innerHTML;
  const setup = readSetup();
  document.addEventListener("stepwatch:refresh", () => {
    if (readSetup() !== setup) location.reload();
  });

  // A zoom changes the address alone, and the tables and their links have to follow.
  let following;
  document.addEventListener("stepwatch:view", async () => {
    following?.abort();
    following = new AbortController();
    const { signal } = following;
    const parts = [...document.querySelectorAll("[data-zoomed]")];
    parts.forEach((part) => part.setAttribute("aria-busy", "true"));
    const text = await fetch(location.href, { signal, redirect: "error" })
      .then((answer) => (answer.ok ? answer.text() : null))
      .catch(() => null);
    if (signal.aborted) return;
    // Each panel says what it covers, so one that could not follow is still true.
    const page = new DOMParser().parseFromString(text ?? "", "text/html");
    for (const part of parts) {
      const fresh = page.getElementById(part.id);
      if (fresh) part.replaceChildren(...fresh.childNodes);
      part.removeAttribute("aria-busy");
    }
  });
})();
