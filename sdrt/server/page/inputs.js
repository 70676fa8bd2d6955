// The input pictures: one to start from with its mask, references, and those that steer.
import * as brush from "./brush.js";
import { dataUrl, element, keep, kept, reporting, say } from "./common.js";

const sections = Object.fromEntries([...document.querySelectorAll("[data-input]")].map((x) => [x.dataset.input, x]));
const pictures = Object.fromEntries(Object.keys(sections).map((name) => [name, []])); // as data URLs
const chooser = (name) => sections[name].querySelector("[type=file]");
let taken = []; // by the model

const keepMask = () => keep("mask", brush.strokes);

function thumbnail(name, url, index) {
  const button = element("button", { type: "button", ariaLabel: `Take out picture ${index + 1}` });
  button.append(element("img", { src: url, alt: "" }), "Take out");
  button.onclick = reporting(async () => {
    await set(name, pictures[name].toSpliced(index, 1));
    chooser(name).focus();
  });
  return button;
}

function show() {
  for (const [name, section] of Object.entries(sections)) {
    section.hidden = !taken.includes(name) && !pictures[name].length;
    section.classList.toggle("in-use", pictures[name].length > 0);
    section.querySelector(".thumbnails").replaceChildren(...pictures[name].map((url, i) => thumbnail(name, url, i)));
  }
}

async function set(name, urls, strokes = []) {
  pictures[name] = urls;
  if (!keep(name, urls)) keep(name, "too large");
  if (name === "init_img") await brush.paintOn(urls[0], strokes, keepMask);
  keepMask();
  show();
}

async function add(name, files) {
  const urls = await Promise.all([...files].map(dataUrl));
  for (const [index, src] of urls.entries()) {
    const fault = new Error(`${files[index].name} is no picture that this browser reads. Choose a PNG, JPEG or WebP file.`);
    await element("img", { src }).decode().catch(() => Promise.reject(fault));
  }
  if (urls.length) await set(name, chooser(name).multiple ? [...pictures[name], ...urls] : urls.slice(0, 1));
}

export function offer(names) {
  taken = names;
  show();
}

// A model that takes references edits by those.
export async function edit(url) {
  const name = taken.includes("ref_images") ? "ref_images" : "init_img";
  await set(name, [url]);
  sections[name].open = true;
  chooser(name).focus();
  say("Say what to make of this picture, and generate.");
}

// As the fields of a job.
export function values() {
  const given = Object.entries(pictures).filter(([, urls]) => urls.length);
  const fields = Object.fromEntries(given.map(([name, urls]) => [name, chooser(name).multiple ? urls : urls[0]]));
  const mask = brush.mask();
  return mask ? { ...fields, mask } : fields;
}

// Returns notices of those that could not be kept through a reload.
export async function restore() {
  const strokes = kept("mask") ?? [];
  const notices = [];
  for (const [name, section] of Object.entries(sections)) {
    const urls = kept(name) ?? [];
    if (!Array.isArray(urls)) notices.push(`${section.firstElementChild.textContent}: too large to keep, so choose it again.`);
    await set(name, Array.isArray(urls) ? urls : [], Array.isArray(urls) ? strokes : []);
  }
  return notices;
}

for (const [name, section] of Object.entries(sections)) {
  chooser(name).onchange = reporting(async ({ target }) => {
    await add(name, [...target.files]).finally(() => (target.value = ""));
  });
  section.ondrop = reporting(async (event) => {
    event.preventDefault();
    event.stopPropagation();
    section.open = true;
    await add(name, [...event.dataTransfer.files]);
  });
}
