// Runs before the first paint, so that a chosen theme never flashes the other.
try {
  const chosen = localStorage.getItem("theme");
  if (chosen) document.documentElement.dataset.theme = chosen;
} catch {
  // Storage is turned off, so the system's theme stands.
}
