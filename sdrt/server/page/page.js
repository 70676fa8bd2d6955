// Whatever a user or the server wrote reaches the page through textContent or value, never as markup.
const byId = (id) => document.getElementById(id);
const form = byId("form");
const fields = form.elements;
const REUSED = "model prompt negative_prompt width height steps cfg_scale sampling_method scheduler seed".split(" ");
let running = null;

async function api(route, body, signal) {
  const headers = byId("key").value ? { Authorization: `Bearer ${byId("key").value}` } : {};
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`sdapi/v1/${route}`, { headers, signal, ...sent });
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
  fields.sampling_method.append(...samplers.map((x) => new Option(x.name, x.aliases[0])));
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
    for (const name of REUSED) fields[name].value = settings[name];
    fields.batch_size.value = "";
    fields.prompt.focus();
  };
  part(".remove").onclick = () => {
    card.remove();
    stored((pictures) => pictures.delete(picture.id));
  };
  byId("gallery").prepend(card);
}

async function follow(ticket, job) {
  while (running === job) {
    const now = await api(`progress?id_task=${ticket}`).catch(() => null);
    if (now && running === job) {
      const { sampling_step: done, sampling_steps: total } = now.state;
      byId("progress").value = now.progress;
      say(now.queue_position ? `Waiting behind ${now.queue_position}` : total ? `Step ${done} of ${total}` : "Starting");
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

async function generate(event) {
  event.preventDefault();
  const given = [...fields].filter((field) => field.name && field.value !== "");
  const body = Object.fromEntries(given.map((x) => [x.name, x.type === "number" ? x.valueAsNumber : x.value]));
  const ticket = `${Date.now()}-${Math.random()}`;
  const extras = { sampler_name: body.sampling_method, override_settings: { sd_model_checkpoint: body.model } };
  setRunning(new AbortController());
  follow(ticket, running);
  try {
    const { images, info } = await api("txt2img", { ...body, ...extras, force_task_id: ticket }, running.signal);
    const { all_seeds: seeds, infotexts, ...settings } = JSON.parse(info);
    images.forEach((png, i) => {
      const picture = { id: [Date.now(), ticket, i], png, settings: { ...settings, seed: seeds[i] } };
      show(picture);
      stored((pictures) => pictures.put(picture));
    });
    say(images.length ? "Done" : "Interrupted");
  } catch (error) {
    if (error.name !== "AbortError") throw error;
    say("Cancelled");
  } finally {
    setRunning(null);
  }
}

form.onsubmit = reporting(generate);
byId("cancel").onclick = () => running.abort(); // the server stops a job whose client has left
byId("key").onchange = reporting(connect);
fields.model.onchange = reporting(async () => {
  await api("options", { sd_model_checkpoint: fields.model.value });
  await showDefaults();
});
stored((pictures) => (pictures.getAll().onsuccess = (event) => event.target.result.forEach(show)));
reporting(connect)();
