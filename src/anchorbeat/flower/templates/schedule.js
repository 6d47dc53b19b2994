// Keeps the page current, and says so when it cannot. All HTML comes from the server.
(() => {
  const byId = (id) => document.getElementById(id);
  const page = byId("schedule");
  const refreshes = "refresh" in page.dataset;
  const [EVERY, PICTURE_EVERY, PATIENCE] = [5000, 60000, 60000];
  const FRESH_FOR = refreshes ? 15000 : 60000;

  const address = new URL(location.href);
  address.searchParams.delete("done");
  history.replaceState(null, "", address);

  // Going by the origin leaves out a login in the address, which fetch would refuse.
  // A redirect means that the login has ended.
  async function load(path, options) {
    const signal = AbortSignal.timeout(PATIENCE);
    const answer = await fetch(location.origin + path, { redirect: "error", signal, ...options });
    return new DOMParser().parseFromString(await answer.text(), "text/html");
  }

  const keyOf = (node) =>
    [node.nodeName, node.id || node.dataset?.key || [node.className, node.action]].join();

  // Changes only what differs, so that focus, typed text and selections outlive an update.
  function update(old, fresh) {
    let place = old.firstChild;
    const dropUpTo = (end) => {
      while (place !== end) {
        const next = place.nextSibling;
        place.remove();
        place = next;
      }
    };
    for (const node of [...fresh.childNodes]) {
      let twin = place;
      while (twin && keyOf(twin) !== keyOf(node)) twin = node.tagName ? twin.nextSibling : null;
      if (!twin) {
        old.insertBefore(node, place);
        continue;
      }
      dropUpTo(twin);
      place = twin.nextSibling;
      if (twin.isEqualNode(node) || twin.id === "forecast") continue;
      if (!node.tagName) {
        twin.nodeValue = node.nodeValue;
        continue;
      }
      for (const { name } of [...twin.attributes]) if (!node.hasAttribute(name)) twin.removeAttribute(name);
      for (const { name, value } of node.attributes) if (twin.getAttribute(name) !== value) twin.setAttribute(name, value);
      update(twin, node);
    }
    dropUpTo(null);
  }

  async function fill(part, path, options, isWanted = () => true) {
    const fresh = await load(path, options).catch(() => null);
    if (!isWanted()) return;
    if (fresh) update(part, fresh.body);
    else part.textContent = "Flower does not answer.";
  }

  async function draw() {
    const picture = byId("forecast");
    if (!picture || Date.now() - picture.drawnAt < PICTURE_EVERY) return;
    picture.drawnAt = Date.now();
    await fill(picture, picture.dataset.source);
    if (!picture.querySelector("figure")) picture.drawnAt = 0;
  }

  let [readAt, title, hasFailed, isReading] = [Date.now(), document.title, false, false];

  function judge() {
    const isStale = hasFailed || Date.now() - readAt > FRESH_FOR;
    const cause = refreshes ? "Flower has not answered since, or the login has ended." : "Updates are off.";
    const words = `It was read at ${new Date(readAt).toLocaleTimeString()}. ${cause}`;
    const line = byId("stale").querySelector("span");
    if (line.textContent !== words) line.textContent = words;
    byId("stale").hidden = !isStale;
    page.classList.toggle("schedule-stale", isStale);
    document.title = isStale ? `Out of date · ${title}` : title;
  }

  async function refresh() {
    if (!refreshes || document.hidden || isReading) return;
    isReading = true;
    const fresh = await load(address.pathname + address.search).catch(() => null);
    const content = fresh?.getElementById("schedule");
    [isReading, hasFailed] = [false, !content];
    if (content) {
      update(page, content);
      [readAt, title] = [Date.now(), fresh.title];
      draw();
    }
    judge();
  }

  if ("live" in page.dataset) {
    draw();
    setInterval(refresh, EVERY);
    setInterval(judge, 1000);
    document.addEventListener("visibilitychange", () => (judge(), refresh()));
  }

  // An anchor in the address would not do: Flower's script then scrolls too, and cancels this.
  const results = page.querySelector("[data-in-view]");
  if (results && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") {
    results.focus({ preventScroll: true });
    results.scrollIntoView({ behavior: "instant" });
  }

  page.addEventListener("submit", (event) => {
    const form = event.target;
    const holdsAll = form.elements.prefix?.value === "";
    const question = holdsAll ? "Hold every entry?" : form.dataset.confirm;
    if (question && !confirm(question)) event.preventDefault();
  });

  // The bars are one stop for Tab, and the arrow keys move between them.
  page.addEventListener("keydown", (event) => {
    const bars = [...page.querySelectorAll(".schedule-chart a")];
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || !bars.includes(event.target)) return;
    event.preventDefault();
    bars[bars.indexOf(event.target) + step]?.focus();
  });

  const form = page.querySelector("[data-preview]");
  let typing;
  form?.addEventListener("input", () => {
    clearTimeout(typing);
    const mine = (typing = setTimeout(() => {
      const options = { method: "POST", body: new URLSearchParams(new FormData(form)) };
      fill(byId("preview"), form.dataset.preview, options, () => mine === typing);
    }, 250));
  });
})();
