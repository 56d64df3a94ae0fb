// The console's frame: signing in, and showing the view that the address names.

import { ApiError, ask } from "./api.js";
import { address, button, element, fill, form } from "./dom.js";
import { Notice } from "./parts.js";
import { enrolView } from "./views/enrol.js";
import { galleryView } from "./views/gallery.js";
import { peopleView } from "./views/people.js";
import { personView } from "./views/person.js";
import { photoView } from "./views/photo.js";
import { reviewView } from "./views/review.js";
import { searchView } from "./views/search.js";

/** @type {Record<string, {title: string, show: (visit: Visit) => Child[] | Promise<Child[]>, under?: string, changes?: true}>} */
const VIEWS = {
  search: { title: "Search", show: searchView },
  people: { title: "People", show: peopleView },
  person: { title: "Person", show: personView, under: "people" },
  photo: { title: "Photo", show: photoView, under: "people" },
  review: { title: "Review", show: reviewView, changes: true },
  enrol: { title: "Enrol", show: enrolView, changes: true },
  gallery: { title: "Gallery", show: galleryView },
};

const [main, nav, signOut] = ["main", "nav", "#sign-out"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);
/** @type {{admin: boolean} | null} */
let caller = null;
let leaving = new AbortController();

async function show() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const notice = new Notice();
  fill(main, element("h1", { className: "unseen" }, "facedex"), notice.line);
  const children = await notice.during("Loading…", () => viewAtAddress(signal));
  if (signal.aborted) return;
  if (!children) return main.append(button("Try again", show));
  fill(main, ...children);
  // As after loading a page, the keyboard and screen readers start at the top.
  const start = /** @type {HTMLElement | null} */ (main.querySelector("[autofocus]") ?? main.querySelector("h1"));
  if (start?.tagName === "H1") start.tabIndex = -1;
  start?.focus();
}

/** @param {AbortSignal} signal */
async function viewAtAddress(signal) {
  caller ??= await callerOfKey();
  signOut.hidden = !sessionStorage.getItem("key");
  if (!caller) return signInView();
  const { admin } = caller;
  const url = new URL(location.hash.replace(/^#\/*/, "/"), location.origin);
  const [name, ...path] = url.pathname.split("/").filter(Boolean);
  const allowed = Object.entries(VIEWS).filter(([, view]) => admin || !view.changes);
  const [shown, view] = allowed.find(([each]) => each === name) ?? allowed[0];
  const links = allowed.filter(([, each]) => !each.under);
  const current = (/** @type {string} */ each) => (each === (view.under ?? shown) ? "page" : null);
  fill(
    nav,
    ...links.map(([each, { title }]) => element("a", { href: address([each]), ariaCurrent: current(each) }, title)),
  );
  document.title = `${view.title} – facedex`;
  return view.show({ path: shown === name ? path : [], query: url.searchParams, signal, admin, reload: show });
}

/** Null if the worker needs a key and has not been given a right one, which is then forgotten. */
async function callerOfKey() {
  try {
    return await ask("caller");
  } catch (error) {
    if (!(error instanceof ApiError) || error.status !== 401) throw error;
    sessionStorage.removeItem("key");
    return null;
  }
}

function signInView() {
  const notice = new Notice();
  const key = element("input", { type: "password", required: true, autocomplete: "off", autofocus: true });
  const signIn = () =>
    notice.during("Checking…", async () => {
      sessionStorage.setItem("key", key.value.replace(/\p{Cc}/gu, "").trim());
      caller = await callerOfKey();
      if (!caller) throw new ApiError("Wrong key. Check it, and try again.", 401);
      show();
    });
  const fields = form(signIn, element("label", {}, "Key", key), element("button", { className: "main" }, "Sign in"));
  return [element("h1", {}, "Sign in"), element("p", {}, "This gallery needs a key."), fields, notice.line];
}

signOut.onclick = () => {
  sessionStorage.removeItem("key");
  location.reload(); // which also forgets the last search
};
// Or the browser would leave the console to show a dropped file.
for (const kind of ["dragover", "drop"]) document.addEventListener(kind, (event) => event.preventDefault());
window.onhashchange = show;
show();
