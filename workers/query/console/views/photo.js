// A photo: whole, with each face leading to its person.

import { ask, picture } from "../api.js";
import { address, element } from "../dom.js";
import { cards, marked, Notice, thumbnail } from "../parts.js";
import { count, dayOf, nameOf, REJECTIONS, shortPath } from "../words.js";

/** @param {Visit} visit */
export async function photoView({ query, signal }) {
  const uri = query.get("uri") ?? "";
  /** @type {{taken: string | null, faces: StoredFace[]}} */
  const { taken, faces } = await ask("photo", { query: { uri }, signal });
  const chosen = faces.find((face) => face.face_id === query.get("face"));
  const page = (chosen ?? faces[0])?.page ?? null;

  /** @param {StoredFace} face */
  function lead(face) {
    const made = face.person_id ? element("a", { href: address(["person", face.person_id]) }) : element("div");
    made.className = face === chosen ? "chosen" : "";
    return made;
  }

  /** @param {StoredFace} face */
  function mark(face) {
    const made = Object.assign(lead(face), { title: captionOf(face) });
    // The list beside the photo serves the keyboard.
    return face.person_id ? Object.assign(made, { tabIndex: -1, ariaLabel: captionOf(face) }) : made;
  }

  /** @param {StoredFace} face */
  function card(face) {
    const made = lead(face);
    made.append(thumbnail(face.face_id, signal), element("span", {}, captionOf(face)));
    if (face.person_name && !face.identity) made.append(element("span", { className: "tag" }, "Guess"));
    if (face.page) made.append(element("small", {}, `Page ${face.page}`));
    return element("li", {}, made);
  }

  const notice = new Notice();
  const frame = element("div", { id: "whole" }, notice.line);
  notice.during("Loading the photo…", async () => {
    const shown = await picture("photo/picture", { query: { uri, page }, signal });
    /** @type {[Box, HTMLElement][]} */
    const marks = faces.flatMap((face) => (face.box && face.page === page ? [[face.box, mark(face)]] : []));
    frame.prepend(marked(shown, marks));
  });
  const listed = element(
    "div",
    {},
    element("h2", {}, faces.length ? count(faces.length, "face") : "No face was found"),
    cards(...faces.map(card)),
  );
  return [
    element("h1", {}, shortPath(uri)),
    element("p", { className: "soft" }, taken ? `${dayOf(taken)} · ${uri}` : uri),
    element("div", { className: "beside" }, frame, listed),
  ];
}

/** @param {StoredFace} face */
function captionOf(face) {
  if (face.person_id || face.identity) return nameOf(face);
  return face.rejected ? `Left out: ${REJECTIONS[face.rejected]}` : "Not sorted into a person yet";
}
