// Submitting a job and following it. It goes on at the server, so a reloaded page takes it up again.
import { api, download, events } from "./api.js";
import { byId, dataUrl, keep, kept, say } from "./common.js";
import * as gallery from "./gallery.js";

const STAGES = { prepare: "Preparing", condition: "Reading the prompt", decode: "Decoding", finish: "Finishing" };
const RETRY_MILLISECONDS = 1000;
let running = null;

const count = (job) => `${job.fetched} of ${job.wanted} picture${job.wanted > 1 ? "s" : ""} made`;

function setRunning(job) {
  running = job;
  byId("generate").ariaDisabled = Boolean(job); // a disabled button would lose the keyboard's focus
  if (!job && document.activeElement === byId("cancel")) byId("generate").focus();
  byId("cancel").disabled = !job;
  byId("preview").hidden = true;
  byId("progress").value = 0;
}

function showProgress(job, state) {
  const stepsEach = state.steps / job.wanted;
  const step = state.steps && `Step ${((state.steps_done - 1) % stepsEach) + 1} of ${stepsEach}`;
  const doing = state.queue_position ? `Waiting, number ${state.queue_position} in line` : STAGES[state.stage] || step || "Starting";
  const number = Math.min(job.fetched + 1, job.wanted);
  say(job.wanted > 1 ? `Picture ${number} of ${job.wanted} · ${doing}` : doing, state.warnings);
  byId("progress").value = state.steps && state.steps_done / state.steps;
  if (state.preview) byId("preview").src = state.preview;
  byId("preview").hidden = !state.preview;
}

async function fetchPictures(job, state) {
  while (job.fetched < state.pictures.length) {
    const file = await download(`jobs/${job.id}/pictures/${job.fetched}`);
    const png = (await dataUrl(file)).split(",")[1];
    const settings = { ...job.settings, ...state.pictures[job.fetched].settings };
    const isKept = await gallery.add({ id: [job.time, job.id, job.fetched], png, type: file.type, settings });
    job.fetched += 1;
    job.isAllKept &&= isKept;
    if (job.isAllKept) keep("job", job); // otherwise a reload fetches it again
  }
}

// Returns the job's last state, or null if the user gave up on a server that does not answer.
async function lastState(job) {
  for (;;) {
    try {
      for await (const state of events(`jobs/${job.id}/events?preview=true`)) {
        await fetchPictures(job, state);
        if (!["queued", "running"].includes(state.status)) return state;
        showProgress(job, state);
      }
    } catch (error) {
      if (![0, 502, 503, 504].includes(error.status)) throw error;
      if (job.isCancelled) return null;
      say(`${error.message} The page keeps trying; ${count(job)} so far.`, [], true);
    }
    await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
  }
}

async function follow(job) {
  try {
    const state = await lastState(job);
    if (job.isAllKept) keep("job", null);
    if (state?.error) throw new Error(state.error.message);
    const notices = [...(state?.warnings ?? []), ...(job.isAllKept ? [] : ["The browser's storage is full. Save the new pictures, or remove old ones."])];
    say(`${state?.status === "succeeded" ? "Done" : job.isCancelled ? "Cancelled" : "Stopped by the server"}: ${count(job)}`, notices);
  } catch (error) {
    if (error.status === 404) keep("job", null);
    throw job.fetched ? new Error(`${count(job)}, then: ${error.message}`) : error;
  } finally {
    setRunning(null);
  }
}

// `settings` are those that its pictures have, unless they record others.
export async function submit(route, body, settings = {}) {
  if (running) return;
  const job = { time: Date.now(), fetched: 0, isAllKept: true, settings };
  setRunning(job);
  say("Sending");
  try {
    const state = await api(route, body);
    Object.assign(job, { id: state.id, wanted: state.pictures_wanted });
  } catch (error) {
    setRunning(null);
    throw error;
  }
  keep("job", job);
  if (job.isCancelled) cancel();
  await follow(job);
}

export async function resume() {
  const job = kept("job");
  if (!job || running) return;
  setRunning(job);
  await follow(job);
}

export function cancel() {
  running.isCancelled = true;
  if (running.id) api(`jobs/${running.id}/cancel`, {}).catch(() => null); // whoever follows it says what is wrong
}
