// Keeps a page current by patching it in place, so that typed text, focus and open details stay.
// Without this script every page still works, with times in UTC.

const EVERY = 2000;
const STEADY = 800;
const main = document.querySelector("main");

const clock = { hour: "2-digit", minute: "2-digit", second: "2-digit" };
const day = { year: "numeric", month: "short", day: "numeric" };
const formats = {
  clock: new Intl.DateTimeFormat(undefined, clock),
  date: new Intl.DateTimeFormat(undefined, { ...day, ...clock }),
  deadline: new Intl.DateTimeFormat(undefined, { ...day, ...clock, second: undefined, timeZoneName: "short" }),
};

function timeLeft(date) {
  const minutes = (date - Date.now()) / 60000;
  const [unit, size] = minutes > 2880 ? ["day", 1440] : minutes > 120 ? ["hour", 60] : ["minute", 1];
  return new Intl.RelativeTimeFormat("en").format(Math.round(minutes / size), unit);
}

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const text = formats[time.dataset.as].format(date);
    time.textContent = time.dataset.as === "deadline" ? `${text} (${timeLeft(date)})` : text;
  }
}

const hasTypedText = (node) => [...node.querySelectorAll("textarea")].some((field) => field.value);

function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.matches("textarea, select") || shown.isEqualNode(fresh)) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  patchChildren(shown, fresh);
}

// Children with an id are matched by it, and the others by position. Moving a node would take its focus away.
function patchChildren(shown, fresh) {
  const unmatched = new Set(shown.childNodes);
  const named = new Map([...shown.children].map((child) => [child.id, child]));
  const ids = new Set([...fresh.children].map((child) => child.id));
  let cursor = shown.firstChild;
  for (const child of [...fresh.childNodes]) {
    while (cursor && (!unmatched.has(cursor) || (cursor.id && !ids.has(cursor.id)))) cursor = cursor.nextSibling;
    const match = child.id ? named.get(child.id) : !cursor?.id && cursor?.nodeName === child.nodeName && cursor;
    if (match) {
      patch(match, child);
      unmatched.delete(match);
      cursor = match.nextSibling;
    } else shown.insertBefore(child, cursor);
  }
  unmatched.forEach(retire);
}

function retire(node) {
  if (!node.matches?.("[data-question]") || !hasTypedText(node)) return node.remove();
  node.classList.add("stale");
  for (const button of node.querySelectorAll("button")) button.disabled = true;
}

const layout = () =>
  [...main.querySelectorAll("[data-question]")].map((card) => `${card.id}@${card.getBoundingClientRect().top}`).join();

// The second half of a double click would be refused, and hide that the first was recorded.
let sent = false;
addEventListener("pageshow", () => (sent = false));
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (sent) event.preventDefault();
  sent = true;
});

async function refresh() {
  const response = await fetch(main.dataset.source, { redirect: "error", signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main[data-source]");
  if (!response.ok || !fresh) throw new Error(`the console answered ${response.status}`);
  const before = layout();
  localise(fresh);
  patch(main, fresh);
  document.title = page.title;
  if (layout() !== before) {
    // A click that was aimed at one button must not land on another that has just taken its place.
    document.body.classList.add("moving");
    setTimeout(() => document.body.classList.remove("moving"), STEADY);
  }
}

async function keepCurrent() {
  const offline = document.getElementById("offline");
  for (let took = 0; ; ) {
    // A heavy page is asked for less often, and a hidden one only for the count in its title.
    await new Promise((resolve) => {
      document.onvisibilitychange = resolve;
      setTimeout(resolve, document.hidden ? 30000 : Math.min(Math.max(EVERY, 5 * took), 30000));
    });
    const began = performance.now();
    offline.hidden = await refresh().then(() => true, () => false);
    took = performance.now() - began;
    sent = false; // the person may have stopped the request
  }
}

localise(document);
if (main.dataset.source) {
  history.replaceState(null, "", main.dataset.source); // reloading repeats neither a form nor its notice
  keepCurrent();
}
