// Shows the trigger in words, with its next runs, while it is typed.
"use strict";
document.addEventListener("DOMContentLoaded", () => {
  const preview = document.getElementById("preview");
  if (!preview) return;
  const page = document.getElementById("zones").dataset;
  const [name, trigger, zone] = ["name", "trigger", "zone"].map((key) => document.getElementById(`id_${key}`));
  let timer, latest;

  async function ask() {
    if (!trigger.value.trim()) return { text: "-", runs: [], ok: true };
    const query = new URLSearchParams({ name: name ? name.value : page.name, trigger: trigger.value, zone: zone.value });
    try {
      return await (await fetch(`${page.preview}?${query}`)).json();
    } catch {
      return { text: "The preview could not be loaded.", runs: [], ok: false };
    }
  }

  async function refresh() {
    const asked = (latest = ask());
    const { text, runs, ok } = await asked;
    if (asked !== latest) return;
    const lines = [text, ...runs].map((textContent) => Object.assign(document.createElement("div"), { textContent }));
    lines[0].className = ok ? "" : "health-failing";
    preview.replaceChildren(...lines);
  }

  for (const field of [name, trigger, zone]) {
    field?.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(refresh, 300);
    });
  }
  refresh();
});
