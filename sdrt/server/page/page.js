// Starting the page, and what its buttons do.
import { api, setKey } from "./api.js";
import { byId, dataUrl, reporting, say } from "./common.js";
import * as gallery from "./gallery.js";
import * as inputs from "./inputs.js";
import * as job from "./job.js";
import * as settings from "./settings.js";

const form = byId("form");

async function connect(notices = []) {
  say("", [...notices, ...(await settings.connect())]);
  if (!byId("sign-in").hidden) form.elements.prompt.focus();
  byId("sign-in").hidden = true;
  await Promise.all([job.resume(), settings.describeModel()]);
}

async function reuse(record) {
  const lost = await settings.reuse(record);
  form.elements.prompt.focus();
  const notices = lost.map((what) => `Not restored: ${what}`);
  say(lost.length ? "Some settings were restored, so the picture will differ." : "The settings were restored.", notices);
}

async function reuseFile(file) {
  const record = (await api("record", { image: await dataUrl(file) })).settings;
  if (!Object.keys(record).length) throw new Error(`${file.name} does not record how it was made. Editors and many sites remove that.`);
  await reuse(record);
}

function upscale(image, record) {
  const body = { image, upscaler: byId("upscaler").value, scale: byId("upscale-by").valueAsNumber || 2 };
  return job.submit("upscales", body, record);
}

form.onsubmit = reporting((event) => {
  event.preventDefault();
  return job.submit("jobs", settings.values());
});
byId("cancel").onclick = job.cancel;
byId("sign-in").onsubmit = reporting((event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  return connect();
});
form.elements.model.onchange = reporting(() => {
  say("");
  return settings.describeModel();
});
byId("reuse-file").onchange = reporting(async ({ target }) => {
  if (target.files.length) await reuseFile(target.files[0]).finally(() => (target.value = ""));
});

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
document.ondragover = (event) => void (hasFiles(event) && event.preventDefault());
document.ondrop = reporting(async (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  await reuseFile(event.dataTransfer.files[0]);
});

reporting(async () => {
  settings.restore();
  await gallery.open({ reuse: (_, record) => reuse(record), edit: inputs.edit, upscale });
  await connect(await inputs.restore());
})();
