const editor = document.getElementById("q");

// Ctrl+Enter, or Command+Enter, runs the query.
editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    editor.form.requestSubmit();
  }
});

// The caret starts at a syntax error. Columns count characters, and a caret counts UTF-16 units.
if (editor.dataset.line) {
  const lines = editor.value.split("\n").slice(0, Number(editor.dataset.line));
  lines.push([...lines.pop()].slice(0, editor.dataset.column - 1).join(""));
  const offset = lines.join("\n").length;
  editor.setSelectionRange(offset, offset);
}
