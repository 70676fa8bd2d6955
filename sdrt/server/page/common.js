// Whatever a user or the server wrote reaches the page through textContent or value, never as markup.
export const byId = (id) => document.getElementById(id);
export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

export function say(text, notices = [], isError = false) {
  if (byId("status").textContent !== text) byId("status").textContent = text;
  byId("status").classList.toggle("error", isError);
  if (byId("notices").textContent === notices.join("")) return; // or a screen reader would repeat them
  byId("notices").replaceChildren(...notices.map((textContent) => element("li", { textContent })));
}

// Makes a handler that shows its error.
export function reporting(work) {
  return async (...given) => {
    try {
      await work(...given);
    } catch (error) {
      say(error.message, [], true);
    }
  };
}

// What is kept for this tab, through a reload. `keep` says whether the browser took it.
export function keep(name, value) {
  try {
    sessionStorage.removeItem(name);
    sessionStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function kept(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

export function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("That file cannot be read. Choose it again."));
    reader.readAsDataURL(blob);
  });
}
