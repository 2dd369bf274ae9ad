// Whatever comes from the gallery goes into the page as text, never as markup.

const $ = (id) => document.getElementById(id);
const PAGE = 24;
const MOST_MATCHES = 1000;
const USUAL_RATE = 0.01;
const RATES = [0.001, USUAL_RATE, 0.05, 0.1];
const OWN_KEYS = ["path", "score", "label", "id", "box"];

let health;
let columnsShown;
let query; // {embedding, entry}: the answer of /embed, and the match if one was clicked.
let wanted = PAGE;
let running = new AbortController();

const percent = (share) => share.toLocaleString("en", { style: "percent", maximumFractionDigits: 1 });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// One label, as a flat folder's name gives, tells no two images apart.
const labelled = () => health.labels > 1;
const fileName = (path) => path.split(/[\\/]/).pop();

// Labels of nested folders are long words, which read best when broken at their slashes.
function write(element, text = "") {
  element.replaceChildren(...text.split(/(?<=\/)/).flatMap((part) => [part, document.createElement("wbr")]));
}

async function ask(url, options = {}) {
  const headers = { ...options.headers };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const response = await fetch(url, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    $("main").hidden = true;
    $("unlock").hidden = false;
    $("token").focus();
    throw new Error(sessionStorage.token ? "That is not this gallery's token." : "");
  }
  const problem = await response.json().catch(() => ({}));
  throw new Error(problem.detail ?? `The server answered with error ${response.status}.`);
}

const askJson = async (url, options) => (await ask(url, options)).json();
const askPicture = async (id) => (await ask(`images/${id}`)).blob();

function askAbout(route, options, signal) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify({ ...query.embedding, query: null });
  return askJson(`${route}?${new URLSearchParams(options)}`, { method: "POST", headers, body, signal });
}

// A newer action cancels the one before, so a slow answer never replaces a later one.
async function act(action) {
  running.abort();
  const { signal } = (running = new AbortController());
  $("problem").hidden = true;
  $("main").ariaBusy = "true";
  try {
    await action(signal);
  } catch (error) {
    if (signal.aborted) return;
    $("problem").textContent = error.message;
    $("problem").hidden = !error.message;
    $("problem").scrollIntoView({ block: "nearest" });
  }
  if (!signal.aborted) $("main").ariaBusy = "false";
}

// Pictures are fetched by script, since an <img> cannot send the token.
async function showPicture(frame, blob) {
  const image = new Image();
  image.alt = "";
  frame.replaceChildren(image);
  try {
    image.src = URL.createObjectURL(await blob);
    await image.decode();
  } catch {
    image.replaceWith("No picture");
  }
  URL.revokeObjectURL(image.src);
}

async function readGallery(signal) {
  // In turn: while the server reads a changed gallery for one request, another may get the old one.
  health = await askJson("health", { signal });
  const columns = await askJson("columns", { signal });
  const labels = labelled() ? `, ${counted(health.labels, "label")}` : "";
  const stale = health.detail ? `, as last read. ${health.detail}` : "";
  $("summary").textContent = `${counted(health.images, "image")}${labels}${stale}`;
  $("per-label-row").hidden = !labelled();
  const layout = JSON.stringify([columns, health.lowest_false_accept]);
  if (layout === columnsShown) return;
  columnsShown = layout;
  const chosen = new Map(filters());
  $("filters").replaceChildren(...columns.map((column) => filterFor(column, chosen.get(column.name))));
  showRates();
}

function filterFor({ name, count, values }, chosen) {
  const listed = values.length === count;
  const field = document.createElement(listed ? "select" : "input");
  if (listed) field.append(new Option("Any", ""), ...values.map((value) => new Option(value, value)));
  else field.placeholder = "Any";
  if (chosen && (!listed || values.includes(chosen))) field.value = chosen;
  field.dataset.column = name;
  const label = document.createElement("label");
  label.append(name, field);
  return label;
}

function filters() {
  const fields = [...$("filters").querySelectorAll("[data-column]")];
  return fields.filter((field) => field.value).map((field) => [field.dataset.column, field.value]);
}

function showRates() {
  const lowest = health.lowest_false_accept ?? 1;
  const rates = RATES.filter((rate) => rate >= lowest);
  if (lowest > USUAL_RATE && lowest < rates[0]) rates.unshift(lowest);
  const chosen = Number($("rate").value) || USUAL_RATE;
  $("rate").replaceChildren(...rates.map((rate) => new Option(percent(rate), rate)));
  $("rate").value = rates.find((rate) => rate >= chosen) ?? rates.at(-1);
  $("rate-row").hidden = !rates.length;
}

async function whyNoVerdict(signal) {
  if (health.lowest_false_accept) return "The gallery has too few labelled photos to tell known from unknown.";
  return askAbout("identify", {}, signal).then(() => "Try again.", (refusal) => refusal.message);
}

// [style, kind, title, note], or null where there is nothing to say.
async function verdict(signal) {
  const { entry } = query;
  if (!labelled()) return null;
  if (entry) return entry.label ? ["", "In the gallery as", entry.label, entry.path] : null;
  if (!$("rate").value) return ["", "No verdict", "", await whyNoVerdict(signal)];
  const rate = Number($("rate").value);
  const { label, confidence } = await askAbout("identify", { false_accept: rate, k: 1 }, signal);
  if (label === null) return ["unknown", "Verdict", "Unknown", `No match is close enough: over ${percent(rate)} of unknown things come as close.`];
  return ["known", "Verdict", label, `Confidence ${percent(Math.floor(confidence * 1000) / 1000)}: that share of unknown things match less well.`];
}

function showVerdict(parts) {
  $("verdict").hidden = !parts;
  const [style, kind, title, note] = parts ?? [];
  $("verdict").className = `card ${style}`;
  $("verdict-kind").textContent = kind;
  write($("verdict-title"), title);
  $("verdict-title").hidden = !title;
  write($("verdict-note"), note);
}

function card(match, label) {
  const item = $("match").content.firstElementChild.cloneNode(true);
  const button = item.querySelector("button");
  const columns = Object.entries(match).filter(([key, value]) => value && !OWN_KEYS.includes(key));
  const note = columns.map(([, value]) => value).join(" · ");
  const named = labelled() && match.label;
  write(item.querySelector("b"), named || fileName(match.path));
  item.querySelector(".score").textContent = match.score.toFixed(2);
  item.querySelector(".note").textContent = note || (named ? fileName(match.path) : "");
  button.title = [match.path, ...columns.map((column) => column.join(": "))].join("\n");
  button.classList.toggle("agrees", match.label === label);
  button.onclick = () => searchByMatch(match);
  showPicture(item.querySelector(".picture"), askPicture(match.id));
  return item;
}

async function search(signal) {
  await readGallery(signal);
  const options = filters().map((filter) => ["where", filter.join("=")]);
  if ($("per-label").checked && labelled()) options.push(["per_label", 1]);
  if ($("rerank").checked) options.push(["rerank", true]);
  $("active").textContent = options.length ? `(${options.length} on)` : "";
  const [{ matches }, parts] = await Promise.all([
    askAbout("search", [...options, ["k", wanted]], signal),
    verdict(signal),
  ]);
  signal.throwIfAborted();
  showVerdict(parts);
  const label = parts?.[0] === "known" ? parts[2] : undefined;
  $("matches").replaceChildren(...matches.map((match) => card(match, label)));
  $("more").hidden = matches.length < wanted || wanted >= Math.min(health.images, MOST_MATCHES);
  $("status").textContent = matches.length
    ? `The nearest ${counted(matches.length, "image")}. Choose one to search by it.`
    : "No image passes these filters.";
}

function searchBy(name, picture, embedding, entry) {
  return act(async (signal) => {
    query = { embedding: await embedding(signal), entry };
    wanted = PAGE;
    $("main").classList.add("asked");
    $("pick-title").textContent = "Choose another photo";
    $("pick-note").textContent = name;
    showPicture($("preview"), picture());
    showVerdict(null);
    $("matches").replaceChildren();
    await search(signal);
  });
}

function searchByFile(file) {
  if (!file) return;
  // The body is sent with no type of its own, so that the server goes by its content alone.
  const embed = (signal) => askJson("embed", { method: "POST", body: file.slice(), signal });
  searchBy(file.name, () => file, embed);
}

function searchByMatch(match) {
  $("results-title").focus({ preventScroll: true }); // The button that had the focus is about to go.
  scrollTo(0, 0);
  const embedding = (signal) => askJson(`images/${match.id}/embedding`, { signal });
  searchBy(fileName(match.path), () => askPicture(match.id), embedding, match);
}

function open() {
  act(async (signal) => {
    await readGallery(signal);
    $("unlock").hidden = true;
    $("main").hidden = false;
    $("pick").focus({ focusVisible: false });
  });
}

$("pick").onclick = () => $("file").click();
$("file").onchange = () => {
  searchByFile($("file").files[0]);
  $("file").value = ""; // The same file may be chosen again.
};
$("controls").onchange = () => act(search);
$("controls").onsubmit = (event) => event.preventDefault();
$("more").onclick = () =>
  act(async (signal) => {
    const shown = $("matches").children.length;
    wanted = Math.min(shown + PAGE, MOST_MATCHES);
    await search(signal);
    $("matches").children[shown]?.querySelector("button").focus();
  });
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
  $("unlock").reset();
  open();
};
document.addEventListener("paste", (event) => searchByFile(event.clipboardData.files[0]));
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  searchByFile(event.dataTransfer.files[0]);
};

$("options").open = matchMedia("(min-width: 721px)").matches;
open();
