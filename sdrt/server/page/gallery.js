// The pictures and videos, which the browser keeps. Each is {id, png, type, settings}, with the file in base 64.
import { byId, element, reporting } from "./common.js";

const shown = new Set();
const unkept = new Set(); // cards whose pictures would be lost with the page
let actions = {};

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("sdrt", 1);
  opening.onupgradeneeded = () => opening.result.createObjectStore("pictures", { keyPath: "id" });
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

// Does one thing with the store, and gives its result once that is on disk.
async function stored(use) {
  const transaction = (await database).transaction("pictures", "readwrite");
  const request = use(transaction.objectStore("pictures"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

async function store(picture, card) {
  const isKept = await stored((pictures) => pictures.put(picture)).then(() => true, () => false);
  card.querySelector(".unkept").hidden = isKept;
  if (!isKept) unkept.add(card);
  return isKept;
}

function show(picture) {
  const card = byId("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  const { settings, type = "image/png" } = picture;
  const url = `data:${type};base64,${picture.png}`;
  const label = settings.prompt || "A picture without a prompt";
  const view = type.startsWith("video/")
    ? element("video", { controls: true, loop: true, muted: true, autoplay: true, ariaLabel: label })
    : element("img", { alt: label });
  view.onload = view.onloadedmetadata = () => {
    const size = `${view.naturalWidth ?? view.videoWidth}×${view.naturalHeight ?? view.videoHeight}`;
    part(".facts").textContent = [settings.model, size, `seed ${settings.seed}`].join(" · ");
  };
  view.src = part(".save").href = url;
  card.prepend(view);
  part(".edit").hidden = part(".upscale").hidden = settings.video_frames > 1;
  part(".prompt").textContent = settings.prompt;
  part(".save").download = `sdrt-${settings.seed}.${type.split("/")[1]}`;
  part(".save").onclick = () => void unkept.delete(card);
  for (const [name, action] of Object.entries(actions)) part(`.${name}`).onclick = reporting(() => action(url, settings));

  part(".remove").onclick = () => {
    card.classList.add("removed");
    unkept.delete(card);
    part(".undo").focus({ preventScroll: true });
    stored((pictures) => pictures.delete(picture.id)).catch(() => null); // it was never there
  };
  part(".undo").onclick = () => {
    card.classList.remove("removed");
    part(".remove").focus({ preventScroll: true });
    store(picture, card);
  };
  shown.add(String(picture.id));
  byId("gallery").prepend(card);
  return card;
}

// `given` holds what each button of a card does with its picture's URL and settings.
export async function open(given) {
  actions = given;
  const pictures = await stored((all) => all.getAll()).catch(() => []);
  pictures.forEach(show);
}

// Says whether the browser has kept it.
export async function add(picture) {
  return shown.has(String(picture.id)) || store(picture, show(picture));
}

addEventListener("beforeunload", (event) => unkept.size && event.preventDefault());
