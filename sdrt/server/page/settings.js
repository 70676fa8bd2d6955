// The form: filling it from the server's choices or a picture's record, keeping it, and reading it.
import { api } from "./api.js";
import { byId, keep, kept } from "./common.js";
import * as inputs from "./inputs.js";

const form = byId("form");
const fields = [...form.elements].filter((field) => field.name);
const fieldOf = (name) => fields.find((field) => field.name === name);
const FOLDERS = ["lora_model_dir", "embd_dir", "hires_upscalers_dir"]; // which the server has its own of
const PICTURE_NEEDED = {
  strength: "init_img",
  control_net: "control_image",
  ip_adapter: "ip_adapter_image",
  photo_maker: "pm_id_images",
};
let server = null; // its settings and choices, once it has answered
let model = null;
let others = {}; // reused settings that have no field

const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.value);
const usualOf = (name) => model?.defaults[name] ?? server.defaults[name];

// Says whether the field has that value now.
function setField(field, value) {
  if (field.type === "checkbox") field.checked = value === true || String(value) === "true";
  else field.value = value ?? "";
  const isSet = field.type === "checkbox" || field.value === String(value ?? "");
  if (field.selectedIndex === -1) field.selectedIndex = 0;
  return isSet;
}

function changed() {
  byId("others").hidden = !Object.keys(others).length;
  byId("others").firstElementChild.textContent = Object.entries(others).map((pair) => pair.join(" ")).join(", ");
  fieldOf("hires").closest("details").classList.toggle("in-use", fieldOf("hires").checked);
  fieldOf("seed").closest("details").classList.toggle("in-use", fieldOf("seed").value !== "");
  const known = fields.filter((field) => server || field.tagName !== "SELECT"); // lists are empty before sign-in
  keep("form", { ...kept("form"), ...Object.fromEntries(known.map((field) => [field.name, valueOf(field)])) });
  keep("others", others);
}

function fill(select, names) {
  const usual = select.dataset.usual ? [new Option(select.dataset.usual, "")] : [];
  select.replaceChildren(...usual, ...names.map((name) => new Option(name, name)));
}

// Returns notices of what could not be restored.
export function restore() {
  const values = kept("form") ?? {};
  const known = fields.filter((field) => field.name in values && (server || field.tagName !== "SELECT"));
  const lost = known.filter((field) => !setField(field, values[field.name]) && values[field.name]);
  others = kept("others") ?? {};
  changed();
  return lost.map(({ name }) => `This server has no ${name} ${values[name]}, so another is chosen.`);
}

export async function connect() {
  server = await api("choices");
  const { choices } = server;
  for (const field of fields) if (field.tagName === "SELECT") fill(field, choices[field.name]);
  fill(byId("lora"), choices.lora);
  fill(byId("upscaler"), choices.upscaler);
  byId("upscaler").value = choices.upscaler.findLast((name) => !["None", "Nearest"].includes(name));
  byId("loras").hidden = !choices.lora.length;
  fieldOf("model").value = server.selected;
  return restore();
}

export async function describeModel() {
  const name = fieldOf("model").value;
  const described = await api(`model?name=${encodeURIComponent(name)}`).catch((error) => error);
  if (name !== fieldOf("model").value) return; // another has been chosen meanwhile
  if (described instanceof Error) throw described;
  model = described;
  form.classList.toggle("video", model.takes.includes("video_frames"));
  inputs.offer(model.takes.filter((input) => input !== "control_image" || server.choices.control_model.length));
  for (const field of fields) {
    if (field.type === "number" && !Array.isArray(usualOf(field.name))) field.placeholder = usualOf(field.name) ?? "";
  }
}

// Fills the form from a picture's record, and returns what could not be restored.
export async function reuse(record) {
  if (!server) throw new Error("Nothing was restored: the page is not connected. Sign in or reload, and try again.");
  const { model: name, left_out: leftOut = [], ...settings } = record;
  const lost = [leftOut].flat().map(String);
  const stem = (file) => String(file).replace(/\.(safetensors|gguf|ckpt|pth?|bin)$/, "");
  const found = server.choices.model.find((each) => [name, stem(name), stem(name).split("/").pop()].includes(each));
  if (found) fieldOf("model").value = found;
  else if (name) lost.push(`the model ${name}`);
  await describeModel();

  if (settings.control_net) settings.control_model = [settings.control_net].flat().map(stem);
  others = {};
  for (const field of fields) if (field.name !== "model") setField(field, "");
  for (const [setting, value] of Object.entries(settings)) {
    const field = fieldOf(setting);
    const isUsual = String(value) === String(setting === "sampler_rng" ? settings.rng : usualOf(setting));
    if (field) {
      if (!setField(field, value)) lost.push(`${setting} ${value}`);
    } else if (setting in server.defaults) {
      if (!isUsual) others[setting] = value;
    } else if (![...FOLDERS, "control_net", "unrecorded"].includes(setting) && String(value) !== model.loaded_with[setting]) {
      lost.push(`${setting} ${value}`);
    }
    if (setting in PICTURE_NEEDED) lost.push(`its input picture (${PICTURE_NEEDED[setting]})`);
  }
  changed();
  return lost;
}

// As the fields of a job.
export function values() {
  const given = inputs.values();
  const video = form.classList.contains("video");
  if (video) delete given.mask; // whose brush is hidden
  const isOn = { ...given, video, hires: fieldOf("hires").checked };
  for (const field of fields) {
    if (!valueOf(field) || (field.dataset.needs && !isOn[field.dataset.needs])) continue;
    given[field.name] = field.type === "number" ? field.valueAsNumber : valueOf(field);
  }
  return { ...others, ...given };
}

form.addEventListener("input", changed);
form.addEventListener("invalid", ({ target }) => target.closest("details")?.setAttribute("open", ""), true);
byId("others").lastElementChild.onclick = () => {
  others = {};
  changed();
  fieldOf("prompt").focus();
};
byId("add-lora").onclick = () => {
  const tag = `<lora:${byId("lora").value}:${byId("lora-weight").value || 1}>`;
  fieldOf("prompt").value = `${fieldOf("prompt").value} ${tag}`.trimStart();
  changed();
};
