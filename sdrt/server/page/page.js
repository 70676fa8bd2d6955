// Whatever a user or the server wrote reaches the page through textContent or value, never as markup.
const byId = (id) => document.getElementById(id);
const form = byId("form");
const fields = form.elements;
const REUSED = "model prompt negative_prompt width height steps cfg_scale sampling_method scheduler seed".split(" ");
let running = null;

async function api(route, body) {
  const headers = byId("key").value ? { Authorization: `Bearer ${byId("key").value}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`sdapi/v1/${route}`, { headers, ...sent });
  if (response.status === 401) byId("key-field").hidden = false;
  const content = await response.json();
  if (!response.ok) throw new Error(content.detail);
  return content;
}

function say(text, isError = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("error", isError);
}

const reporting = (work) => (...given) => work(...given).catch((error) => say(error.message, true));

async function showDefaults() {
  const options = await api("options");
  fields.model.value = options.sd_model_checkpoint;
  for (const name of ["width", "height", "steps", "cfg_scale"]) fields[name].placeholder = options.sdrt_defaults[name] ?? "";
}

async function connect() {
  const [models, samplers, schedulers] = await Promise.all(["sd-models", "samplers", "schedulers"].map((x) => api(x)));
  fields.model.replaceChildren(...models.map((x) => new Option(x.title, x.title)));
  fields.sampling_method.length = fields.scheduler.length = 1;
  fields.sampling_method.append(...samplers.flatMap((x) => x.aliases.map((name) => new Option(x.aliases[1] ? `${x.name} (${name})` : x.name, name))));
  fields.scheduler.append(...schedulers.slice(1).map((x) => new Option(x.label, x.name)));
  await showDefaults();
  say("");
}

// The gallery is kept by the browser. Where that is not allowed, it lasts as long as the page.
const database = new Promise((resolve) => {
  const opening = indexedDB.open("sdrt", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("pictures", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
});
const stored = (use) => database.then((db) => use(db.transaction("pictures", "readwrite").objectStore("pictures")));

function show(picture) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  const { settings } = picture;
  part("img").src = part(".save").href = `data:image/png;base64,${picture.png}`;
  part("img").alt = part(".prompt").textContent = settings.prompt;
  part(".facts").textContent = `${settings.model} · ${settings.width}×${settings.height} · seed ${settings.seed}`;
  part(".save").download = `sdrt-${settings.seed}.png`;
  part(".reuse").onclick = () => {
    for (const name of REUSED) fields[name].value = settings[name] ?? "";
    fields.batch_size.value = "";
    fields.prompt.focus();
  };
  part(".remove").onclick = () => {
    card.remove();
    stored((pictures) => pictures.delete(picture.id));
  };
  byId("gallery").prepend(card);
}

const interrupt = (job) => api(`interrupt?id_task=${job.id}`, {});

async function follow(job) {
  while (running === job) {
    const made = job.made;
    if (job.cancelled) await interrupt(job).catch(() => null); // the first may have overtaken the request itself
    const now = await api(`progress?id_task=${job.id}`).catch(() => null);
    if (now && running === job && made === job.made) {
      const { sampling_step: done, sampling_steps: total } = now.state;
      const stage = now.queue_position ? `Waiting behind ${now.queue_position}` : total ? `Step ${done} of ${total}` : "Starting";
      byId("progress").value = (made + now.progress) / job.wanted;
      say(job.wanted > 1 ? `Picture ${made + 1} of ${job.wanted} · ${stage}` : stage);
      if (now.current_image) byId("preview").src = `data:image/png;base64,${now.current_image}`;
      byId("preview").hidden = !now.current_image;
    }
    await new Promise((resolve) => setTimeout(resolve, 300));
  }
}

function setRunning(job) {
  running = job;
  byId("generate").disabled = Boolean(job);
  byId("cancel").disabled = !job;
  byId("preview").hidden = true;
  byId("progress").value = 0;
}

// Each picture is a request of its own, so it shows as soon as it is finished, and nothing that follows can lose it.
async function makePictures(job, body) {
  while (job.made < job.wanted && !job.cancelled) {
    const { images, info } = await api("txt2img", { ...body, force_task_id: job.id });
    if (!images.length) return;
    const { all_seeds, infotexts, ...settings } = JSON.parse(info);
    const picture = { id: [Date.now(), job.id, job.made], png: images[0], settings };
    show(picture);
    stored((pictures) => pictures.put(picture));
    job.made += 1;
    body.seed = settings.seed + 1;
  }
}

async function generate(event) {
  event.preventDefault();
  const given = [...fields].filter((field) => field.name && field.value !== "");
  const values = Object.fromEntries(given.map((x) => [x.name, x.type === "number" ? x.valueAsNumber : x.value]));
  const { batch_size: wanted = 1, ...body } = values;
  // Whoever knows a job's id can watch and stop it, so it cannot be guessed.
  const job = { id: crypto.getRandomValues(new Uint32Array(4)).join("-"), wanted, made: 0, cancelled: false };
  const count = () => `${job.made} of ${wanted} picture${wanted > 1 ? "s" : ""} made`;
  setRunning(job);
  follow(job);
  try {
    await makePictures(job, body);
    say(`${job.made === wanted ? "Done" : job.cancelled ? "Cancelled" : "Stopped by the server"}: ${count()}`);
  } catch (error) {
    throw job.made ? new Error(`${count()}, then: ${error.message}`) : error;
  } finally {
    setRunning(null);
  }
}

form.onsubmit = reporting(generate);
byId("cancel").onclick = reporting(async () => {
  running.cancelled = true;
  await interrupt(running);
});
byId("key").onchange = reporting(connect);
fields.model.onchange = reporting(async () => {
  await api("options", { sd_model_checkpoint: fields.model.value });
  await showDefaults();
});
stored((pictures) => (pictures.getAll().onsuccess = (event) => event.target.result.forEach(show)));
reporting(connect)();
