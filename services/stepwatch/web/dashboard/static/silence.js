// Keeps the form's account of what it will do in step with what is typed.
{
  const PAUSE_MS = 250;
  const form = document.getElementById("silence");
  const preview = document.getElementById("preview");
  let timer;
  let request;

  async function update({ signal }) {
    const url = `./silence?${new URLSearchParams(new FormData(form))}`;
    const text = await fetch(url, { signal }).then((answer) => answer.text()).catch(() => "");
    if (signal.aborted) return;
    const fresh = new DOMParser().parseFromString(text, "text/html").getElementById("preview");
    preview.replaceChildren(...(fresh?.childNodes ?? ["What this covers could not be checked."]));
    preview.ariaBusy = null;
  }

  form.addEventListener("input", (event) => {
    if (preview.contains(event.target) || event.target.name === "reason") return;
    clearTimeout(timer);
    request?.abort();
    request = new AbortController();
    preview.ariaBusy = "true";
    timer = setTimeout(update, PAUSE_MS, request);
  });
}
