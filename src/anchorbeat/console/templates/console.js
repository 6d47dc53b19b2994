// Keeps the page current, and says so when it cannot. All HTML comes from the server, and every
// operation also works without this script.
(() => {
  const byId = (id) => document.getElementById(id);
  const page = byId("schedule");
  const refreshes = "refresh" in page.dataset;
  const [EVERY, HIDDEN_EVERY, PICTURE_EVERY, PATIENCE] = [5000, 60000, 60000, 60000];
  // How long an answer may take before the page counts as out of date.
  const SLOW = 10000;

  // A reload should not announce the last change again. The address is relative because the page's
  // own may hold a login (user:password@host), which the new one must keep and `location` hides.
  const query = new URLSearchParams(location.search);
  if (query.has("done")) {
    query.delete("done");
    history.replaceState(null, "", `?${query}`);
  }
  const here = () => location.pathname + location.search;

  // Going by the origin leaves out a login in the address, which fetch would refuse.
  // A redirect means that the login has ended.
  async function load(path, options) {
    try {
      const signal = AbortSignal.timeout(PATIENCE);
      const answer = await fetch(location.origin + path, { redirect: "error", signal, ...options });
      return new DOMParser().parseFromString(await answer.text(), "text/html");
    } catch {
      return null;
    }
  }

  const keyOf = (node) => [node.nodeName, node.id || node.dataset?.key || node.className].join();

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

  // Replaces one part of the page with the same part of an answer.
  function fill(id, fresh) {
    const part = fresh?.getElementById(id);
    if (part) update(byId(id), part);
    else byId(id).textContent = fresh?.querySelector(".ab-alert.bad")?.textContent ?? "The server does not answer.";
  }

  async function draw() {
    const picture = byId("forecast");
    if (!picture || Date.now() - picture.drawnAt < PICTURE_EVERY) return;
    picture.drawnAt = Date.now();
    const fresh = await load(picture.dataset.source);
    if (picture.isConnected) fill("forecast", fresh);
    if (!picture.querySelector("figure")) picture.drawnAt = 0;
  }

  // `askedAt` is set while an answer is awaited. A browser slows or stops the timers of a tab in the
  // background, so the page's age alone says nothing against the server: only a failed or slow
  // request does.
  let [readAt, askedAt, title, hasFailed] = [Date.now(), null, document.title, false];

  function judge() {
    const isSlow = askedAt !== null && Date.now() - askedAt > SLOW;
    const isStale = refreshes ? hasFailed || isSlow : Date.now() - readAt > HIDDEN_EVERY;
    const cause = refreshes ? "The server has not answered since, or the login has ended." : "Updates are off.";
    const words = `It was read at ${page.querySelector("time").textContent}. ${cause}`;
    const line = byId("stale").querySelector("span");
    if (line.textContent !== words) line.textContent = words;
    byId("stale").hidden = !isStale;
    page.classList.toggle("ab-stale", isStale);
    document.title = isStale ? `Out of date · ${title}` : title;
  }

  async function refresh() {
    // In the background it is enough to keep the warning in the tab's title true.
    if (!refreshes || askedAt !== null || (document.hidden && Date.now() - readAt < HIDDEN_EVERY)) return;
    askedAt = Date.now();
    const fresh = await load(here());
    [askedAt, hasFailed] = [null, !fresh?.getElementById("schedule")];
    if (!hasFailed) {
      fill("alarm", fresh);
      fill("schedule", fresh);
      [readAt, title] = [Date.now(), fresh.title];
      draw();
    }
    judge();
  }

  if ("live" in page.dataset) {
    draw();
    setInterval(refresh, EVERY);
    setInterval(judge, 1000);
    document.addEventListener("visibilitychange", refresh);
  }

  // An anchor in the address would not do: Flower's script then scrolls too, and cancels this.
  const results = page.querySelector("[data-in-view]");
  if (results && !byId("done") && performance.getEntriesByType("navigation")[0]?.type !== "back_forward") {
    results.focus({ preventScroll: true });
    results.scrollIntoView({ behavior: "instant" });
  }

  // The bars are one stop for Tab, and the arrow keys move between them.
  page.addEventListener("keydown", (event) => {
    const bars = [...page.querySelectorAll(".ab-chart a")];
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey || !bars.includes(event.target)) return;
    event.preventDefault();
    bars[bars.indexOf(event.target) + step]?.focus();
  });

  // While a form is being filled in, the server says what sending it would do.
  const form = page.querySelector("[data-preview]");
  let typing;
  form?.addEventListener("input", () => {
    clearTimeout(typing);
    const mine = (typing = setTimeout(async () => {
      const body = new URLSearchParams([...new FormData(form), ["preview", "1"]]);
      const fresh = await load(here(), { method: "POST", body });
      if (mine === typing) fill("preview", fresh);
    }, 250));
  });
})();
