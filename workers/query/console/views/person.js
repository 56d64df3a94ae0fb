// A person: their photos by date, and naming, correcting, listing and erasing them.

import { ApiError, ask, routeOf } from "../api.js";
import { address, button, download, element, fill, form } from "../dom.js";
import { cards, confirmed, faceCard, Notice, nameField, paged, thumbnail } from "../parts.js";
import { count, dayOf } from "../words.js";

const PAGE = 120;
const PREVIEWED = 24; // faces of an erasure

/** @param {Visit} visit */
export async function personView({ path, signal, admin, reload }) {
  /** @type {Person} */
  const person = await ask(routeOf("people", path[0] ?? ""), { signal }).catch((error) => {
    throw error.status === 404
      ? new ApiError("The gallery has no such person. They may have been erased.", 404)
      : error;
  });
  const notice = new Notice();
  const whole = element("div");
  /** @type {Set<string[]>} the faces of each ticked photo */
  const ticked = new Set();

  const takeOut = button("Not this person", () =>
    notice.during("Taking them out…", async () => {
      await ask(routeOf("people", person.person_id), { change: { not_faces: [...ticked].flat() } });
      if (ticked.size < person.photos) reload();
      else location.hash = address(["people"]);
    }),
  );
  takeOut.disabled = true;

  /** @param {ListedPhoto} listed */
  function photoCard(listed) {
    const tag =
      person.name !== null &&
      element("span", { className: listed.labelled ? "tag sure" : "tag" }, listed.labelled ? "Labelled" : "Guess");
    const day = listed.taken !== null && element("small", {}, dayOf(listed.taken));
    const card = faceCard({ face_id: listed.face_ids[0], photo: listed.photo }, signal, tag, day);
    if (admin) {
      const tick = element("input", { type: "checkbox", ariaLabel: `Select ${listed.photo}` });
      tick.onchange = () => {
        if (tick.checked) ticked.add(listed.face_ids);
        else ticked.delete(listed.face_ids);
        takeOut.disabled = !ticked.size;
        takeOut.textContent = `Not this person${ticked.size ? ` (${ticked.size})` : ""}`;
      };
      card.append(tick);
    }
    return card;
  }

  const byYear = element("div", { id: "photos" });
  /** @type {Map<string, HTMLElement>} */
  const years = new Map();
  const more = paged("photos", { person: person.person_id, limit: PAGE }, signal, (page) => {
    for (const listed of /** @type {ListedPhoto[]} */ (page.photos)) {
      const year = listed.taken?.slice(0, 4) ?? "No date";
      const list = years.get(year) ?? cards();
      if (!years.has(year)) byYear.append(element("h2", {}, year), list);
      years.set(year, list);
      list.append(photoCard(listed));
    }
  });

  const erase = () =>
    notice.during("Looking for all of their faces…", async () => {
      const receipt = await erased(person, signal);
      if (receipt) fill(whole, ...receiptOf(receipt, signal));
    });
  const title = element(
    "div",
    {},
    element("h1", {}, person.name ?? "Unnamed person"),
    element("p", { className: "soft" }, count(person.photos, "photo")),
  );
  fill(
    whole,
    element("div", { className: "portrait" }, thumbnail(person.face_id, signal), title),
    admin && namingForm(person, notice, signal, reload),
    element(
      "div",
      { className: "row actions" },
      admin && takeOut,
      button("Download the list", () => notice.during("Listing…", () => downloadList(person, signal))),
      admin && button("Erase…", erase, "danger"),
    ),
    notice.line,
    byYear,
    more,
  );
  return [whole];
}

/**
 * @param {Person} person
 * @param {Notice} notice
 * @param {AbortSignal} signal
 * @param {() => void} reload
 */
function namingForm(person, notice, signal, reload) {
  const { input, label } = nameField(signal, person.name ?? "");

  async function save() {
    const name = input.value.trim();
    /** @type {Person | null} */
    const other = await ask(routeOf("people", name)).catch((error) =>
      error.status === 404 ? null : Promise.reject(error),
    );
    const isMerge = other !== null && other.person_id !== person.person_id;
    if (isMerge) {
      const pair = element(
        "div",
        { className: "pair" },
        thumbnail(person.face_id, signal),
        thumbnail(other.face_id, signal),
      );
      const outcome = `${name} has ${count(other.photos, "photo")} already. These ${person.photos} will join them.`;
      if (!(await confirmed("Are these the same person?", "Merge", pair, element("p", {}, outcome)))) return;
    }
    const { people } = await ask(routeOf("people", person.person_id), { change: { name }, query: { force: isMerge } });
    history.replaceState(null, "", address(["person", people[0].person_id]));
    reload();
  }

  const hint = element("small", {}, "To merge two people, give them the same name.");
  const submit = element("button", { className: "main" }, "Save name");
  return form(() => input.value.trim() && notice.during("Saving…", save), label, submit, hint);
}

/**
 * @param {Person} person
 * @param {AbortSignal} signal
 */
async function downloadList(person, signal) {
  // A spreadsheet would run a cell that starts like a formula.
  const cell = (/** @type {string} */ text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const lines = ["\ufeffphoto,taken,labelled"];
  let cursor = null;
  do {
    /** @type {{photos: ListedPhoto[], next: string | null}} */
    const page = await ask("photos", { query: { person: person.person_id, limit: 1000, cursor }, signal });
    lines.push(...page.photos.map((each) => `${cell(each.photo)},${each.taken ?? ""},${each.labelled}`));
    cursor = page.next;
  } while (cursor);
  download(`${person.name ?? person.person_id}.csv`, `${lines.join("\r\n")}\r\n`, "text/csv");
}

/**
 * Previews the erasure, and carries it out if the user agrees.
 * @param {Person} person
 * @param {AbortSignal} signal
 * @returns {Promise<Receipt | null>}
 */
async function erased(person, signal) {
  const route = routeOf("people", person.person_id);
  /** @type {Receipt} */
  const { would_erase: faces } = await ask(route, { method: "DELETE", query: { dry_run: true }, signal });
  const shown = cards();
  const showMore = () => {
    const next = faces.slice(shown.children.length, shown.children.length + PREVIEWED);
    shown.append(...next.map((face) => faceCard(face, signal)));
    rest.hidden = shown.children.length === faces.length;
  };
  const rest = button("Show more", showMore);
  showMore();
  const warning = "This cannot be undone. Enrolled photos are deleted, and files in your folders are not changed.";
  const yes = `Erase ${count(faces.length, "face")}`;
  const preview = element("div", { className: "preview" }, shown, rest);
  const agreed = await confirmed(`Erase ${person.name ?? "this person"}?`, yes, element("p", {}, warning), preview);
  return agreed ? ask(route, { method: "DELETE", query: { force: true } }) : null;
}

/**
 * @param {Receipt} receipt
 * @param {AbortSignal} signal
 */
function receiptOf(receipt, signal) {
  const files = receipt.source_photos.filter((photo) => !photo.startsWith("upload://"));
  const save = () => download("receipt.json", JSON.stringify(receipt, null, 2), "application/json");
  return [
    element("h1", {}, `Erased ${count(receipt.faces_erased, "face")}`),
    element(
      "p",
      {},
      "They are out of every answer now. The next cleanups remove their last traces from the gallery's files.",
    ),
    button("Download the receipt", save, "main"),
    receipt.may_remain > 0 && element("h2", {}, `${count(receipt.may_remain, "similar face")} not erased`),
    cards(...receipt.likely_appearances.map((hit) => faceCard(hit, signal))),
    files.length > 0 && element("h2", {}, "These files were not changed"),
    element("ul", {}, ...files.map((photo) => element("li", {}, photo))),
  ];
}
