// Painting a mask over the starting picture, by pointer or by keyboard.
import { byId, element } from "./common.js";

const canvas = byId("brush").querySelector("canvas");
const MAX_SHOWN = 1024; // pixels a side
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
let picture = null;
let cursor = [0.5, 0.5];
let onChange = () => {};

// Each has a size and points, as fractions of the picture's width and height.
export let strokes = [];

const brushSize = () => byId("brush-size").valueAsNumber / 100;

function strokesOn(width, height, colour, background = "transparent") {
  const layer = element("canvas", { width, height });
  const context = Object.assign(layer.getContext("2d"), { fillStyle: background, strokeStyle: colour });
  context.lineCap = context.lineJoin = "round";
  context.fillRect(0, 0, width, height);
  for (const { size, points } of strokes) {
    context.lineWidth = size * width;
    context.beginPath();
    context.moveTo(points[0][0] * width + 0.01, points[0][1] * height); // so that a single point is a dot
    for (const [x, y] of points) context.lineTo(x * width, y * height);
    context.stroke();
  }
  return layer;
}

function draw() {
  if (!picture) return;
  const { width, height } = canvas;
  const context = canvas.getContext("2d");
  context.clearRect(0, 0, width, height);
  context.drawImage(picture, 0, 0, width, height);
  context.drawImage(strokesOn(width, height, "#ff2d95"), 0, 0);
  if (!canvas.matches(":focus-visible")) return;
  context.beginPath();
  context.arc(cursor[0] * width, cursor[1] * height, (brushSize() * width) / 2, 0, 2 * Math.PI);
  for (const [strokeStyle, lineWidth] of [["black", 8], ["white", 4]]) Object.assign(context, { strokeStyle, lineWidth }).stroke();
}

function paint(point, isNewStroke) {
  if (isNewStroke) strokes.push({ size: brushSize(), points: [] });
  strokes.at(-1)?.points.push(point);
  draw();
}

export async function paintOn(url, earlierStrokes, changed) {
  picture = null;
  strokes = earlierStrokes;
  onChange = changed;
  byId("brush").hidden = !url;
  if (!url) return;
  const image = element("img", { src: url });
  await image.decode();
  picture = image;
  const scale = MAX_SHOWN / Math.max(image.naturalWidth, image.naturalHeight);
  Object.assign(canvas, { width: image.naturalWidth * scale, height: image.naturalHeight * scale });
  draw();
}

// White where it was painted, at the picture's own size. Null if nothing was.
export function mask() {
  if (!picture || !strokes.length) return null;
  return strokesOn(picture.naturalWidth, picture.naturalHeight, "white", "black").toDataURL();
}

const pointOf = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];

canvas.onpointerdown = (event) => {
  canvas.setPointerCapture(event.pointerId);
  paint(pointOf(event), true);
};
canvas.onpointermove = (event) => {
  if (canvas.hasPointerCapture(event.pointerId)) paint(pointOf(event), false);
};
canvas.onlostpointercapture = () => onChange();
canvas.onfocus = canvas.onblur = draw;
canvas.onkeydown = (event) => {
  if (event.key === " ") {
    paint(cursor, true);
    onChange();
  } else if (event.key in MOVES) {
    cursor = cursor.map((at, axis) => Math.min(Math.max(at + (MOVES[event.key][axis] * brushSize()) / 2, 0), 1));
    draw();
  } else {
    return;
  }
  event.preventDefault();
};
byId("clear-mask").onclick = () => {
  strokes = [];
  draw();
  onChange();
};
