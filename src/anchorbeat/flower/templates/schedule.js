// Fetches the picture and keeps the page current. All HTML comes from the server.
(() => {
  const page = document.getElementById("schedule");
  const address = new URL(location.href);
  address.searchParams.delete("done");
  history.replaceState(null, "", address);
  let drawnAt = 0;

  // Going by the origin leaves out a login in the address, which fetch would refuse.
  const load = async (path) => (await fetch(location.origin + path)).text();

  async function draw() {
    const picture = document.getElementById("forecast");
    if (!picture || Date.now() - drawnAt < 60000) return;
    drawnAt = Date.now();
    picture.innerHTML = await load(picture.dataset.source);
  }

  const isInUse = () =>
    page.contains(document.activeElement) ||
    !getSelection().isCollapsed ||
    [...page.querySelectorAll("input")].some((input) => input.value !== input.defaultValue);

  async function refresh() {
    if (document.hidden || isInUse()) return;
    const html = await load(address.pathname + address.search);
    const fresh = new DOMParser().parseFromString(html, "text/html");
    const content = fresh.getElementById("schedule");
    if (!content || isInUse()) return;
    const picture = document.getElementById("forecast");
    if (picture) fresh.getElementById("forecast")?.replaceWith(picture);
    else drawnAt = 0;
    page.replaceChildren(...content.childNodes);
    document.title = fresh.title;
    draw();
  }

  const keepCurrent = () => setTimeout(() => refresh().finally(keepCurrent), 5000);
  draw();
  if ("refresh" in page.dataset) keepCurrent();
})();
