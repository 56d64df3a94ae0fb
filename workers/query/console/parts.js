// The pieces that several views are made of.

import { ApiError, ask, picture } from "./api.js";
import { address, button, element, fill } from "./dom.js";
import { shortPath } from "./words.js";

const THUMBNAIL = 160; // pixels

/** @type {WeakMap<Element, () => void>} */
const loaders = new WeakMap();
const inView = new IntersectionObserver(
  (entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      inView.unobserve(target);
      loaders.get(target)?.();
    }
  },
  { rootMargin: "400px" },
);

/** A line that shows that work is running, and what came of it. */
export class Notice {
  line = element("p", { className: "notice", role: "status" });

  /** @param {Child[]} children */
  say(...children) {
    this.line.className = "notice";
    fill(this.line, ...children);
  }

  /**
   * Runs `work`, and shows its failure. Gives undefined if it failed or was aborted.
   * @template Result
   * @param {string} doing
   * @param {() => Promise<Result>} work
   */
  async during(doing, work) {
    const mine = element("span", { className: "busy" }, doing);
    this.say(mine);
    try {
      return await work();
    } catch (error) {
      if (error instanceof DOMException && error.name === "AbortError") return undefined;
      if (!(error instanceof ApiError)) throw error;
      this.say(error.message);
      this.line.classList.add("failed");
      return undefined;
    } finally {
      mine.remove();
    }
  }
}

/**
 * A square that is drawn once it is nearly in view.
 * @param {() => Promise<Picture>} load
 * @param {Box} [box] the part to show, or else all of it
 */
export function square(load, box) {
  const canvas = element("canvas", { className: "face", width: THUMBNAIL, height: THUMBNAIL, ariaHidden: "true" });
  loaders.set(canvas, async () => {
    try {
      const { bitmap, width } = await load();
      const scale = box ? bitmap.width / width : 1;
      const [left, top, right, bottom] = box ?? [0, 0, bitmap.width, bitmap.height];
      const side = Math.max(right - left, bottom - top) * scale * (box ? 1.3 : 1);
      const corner = [((left + right) * scale - side) / 2, ((top + bottom) * scale - side) / 2];
      canvas.getContext("2d")?.drawImage(bitmap, corner[0], corner[1], side, side, 0, 0, THUMBNAIL, THUMBNAIL);
      canvas.classList.add("drawn");
    } catch (error) {
      canvas.title = error instanceof Error ? error.message : "";
      canvas.classList.add("missing");
    }
  });
  inView.observe(canvas);
  return canvas;
}

/**
 * @param {string} face its id
 * @param {AbortSignal} signal
 */
export function thumbnail(face, signal) {
  return square(() => picture(`faces/${face}/crop`, { signal }));
}

/**
 * A face that leads to its photo.
 * @param {{face_id: string, photo: string}} face
 * @param {AbortSignal} signal
 * @param {Child[]} captions
 */
export function faceCard(face, signal, ...captions) {
  const href = address(["photo"], { uri: face.photo, face: face.face_id });
  const path = element("small", { title: face.photo }, shortPath(face.photo));
  return element("li", {}, element("a", { href }, thumbnail(face.face_id, signal), ...captions, path));
}

/** @param {Child[]} items */
export function cards(...items) {
  return element("ul", { className: "cards" }, ...items);
}

/**
 * A photo with a mark over each of some faces. Smaller marks lie on top, so each can be clicked.
 * @param {Picture} shown
 * @param {[Box, HTMLElement][]} marks
 */
export function marked({ bitmap, width, height }, marks) {
  const canvas = element("canvas", { width: bitmap.width, height: bitmap.height, role: "img", ariaLabel: "The photo" });
  canvas.getContext("2d")?.drawImage(bitmap, 0, 0);
  const frame = element("div", { className: "marked" }, canvas);
  frame.style.maxWidth = `min(100%, ${Math.max(bitmap.width, 480)}px, ${(75 * width) / height}vh)`;
  const area = (/** @type {Box} */ [left, top, right, bottom]) => (right - left) * (bottom - top);
  for (const [[left, top, right, bottom], mark] of marks.toSorted(([a], [b]) => area(b) - area(a))) {
    const [across, down] = [100 / width, 100 / height];
    mark.style.left = `${left * across}%`;
    mark.style.top = `${top * down}%`;
    mark.style.width = `${(right - left) * across}%`;
    mark.style.height = `${(bottom - top) * down}%`;
    frame.append(mark);
  }
  return frame;
}

/**
 * Loads a list's first page, and gives the line with a button for each next one.
 * @param {string} route
 * @param {Query} query
 * @param {AbortSignal} signal
 * @param {(page: any) => void} add
 */
export function paged(route, query, signal, add) {
  const notice = new Notice();
  /** @type {string | null} */
  let cursor = null;
  const more = button("Show more", async () => {
    more.disabled = true;
    await notice.during("Loading…", async () => {
      const page = await ask(route, { query: { ...query, cursor }, signal });
      add(page);
      cursor = page.next;
      more.hidden = !cursor;
    });
    more.disabled = false;
  });
  more.click();
  return element("div", { className: "more" }, more, notice.line);
}

/**
 * A place to choose, drop or paste photos.
 * @param {string} label
 * @param {AbortSignal} signal
 * @param {(files: File[]) => void} chosen
 */
export function photoChooser(label, signal, chosen, multiple = false) {
  const input = element("input", { type: "file", accept: "image/*,.heic,.heif,.avif,.jxl,.pgm", multiple });
  const take = (/** @type {FileList | null | undefined} */ files) => files?.length && chosen([...files]);
  input.onchange = () => {
    take(input.files);
    input.value = ""; // or choosing the same file again would be no change
  };
  document.addEventListener("drop", (event) => take(event.dataTransfer?.files), { signal });
  document.addEventListener("paste", (event) => take(event.clipboardData?.files), { signal });
  return element("label", { className: "chooser" }, input, label);
}

/**
 * A field for a name, which offers the names that the gallery has.
 * @param {AbortSignal} signal
 */
export function nameField(signal, value = "") {
  const known = element("datalist", { id: "known-names" });
  const input = element("input", { value, required: true, maxLength: 512, autocomplete: "off" });
  input.setAttribute("list", known.id);
  input.oninput = async () => {
    const q = input.value;
    const { people = [] } = await ask("people", { query: { q, limit: 8 }, signal }).catch(() => ({}));
    const names = /** @type {Person[]} */ (people).flatMap((person) => person.name ?? []);
    if (q === input.value) fill(known, ...names.map((name) => element("option", { value: name })));
  };
  return { input, label: element("label", {}, "Name", input, known) };
}

/**
 * Asks a question in a dialog, and gives whether the user went ahead.
 * @param {string} title
 * @param {string} yes
 * @param {Child[]} children
 * @returns {Promise<boolean>}
 */
export function confirmed(title, yes, ...children) {
  const dialog = element("dialog", { ariaLabel: title });
  const cancel = button("Cancel", () => dialog.close());
  const choices = element(
    "div",
    { className: "row" },
    cancel,
    button(yes, () => dialog.close(yes), "danger"),
  );
  fill(dialog, element("h2", {}, title), ...children, choices);
  document.querySelector("main")?.append(dialog);
  dialog.showModal();
  cancel.focus();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === yes);
    };
  });
}
