// Search: who is in a photo.

import { ApiError, ask, picture } from "../api.js";
import { address, button, element, fill } from "../dom.js";
import { cards, faceCard, marked, Notice, photoChooser, square } from "../parts.js";
import { count, FAILURES, nameOf, REJECTIONS } from "../words.js";

const FIRST_HITS = 24;
const MOST_HITS = 1000;
const NEAREST_SHOWN = 6;

/**
 * @typedef {object} Search
 * @property {File} photo
 * @property {number} k
 * @property {FaceResult[]} faces
 * @property {Map<number, Picture>} pages by number, from 1
 * @property {number} chosen the place of a face in `faces`
 * @property {boolean} allNearest whether every hit that is no match is shown
 */

/** Kept in memory alone, so that Back from a hit finds it. @type {Search | null} */
let last = null;
let onePerPerson = false;

/** @param {Visit} visit */
export function searchView({ signal }) {
  const notice = new Notice();
  const outcome = element("div", { id: "outcome" });
  let running = new AbortController();

  /**
   * @param {string} doing
   * @param {(signal: AbortSignal) => Promise<Search>} work replaces any work that is still running
   */
  function run(doing, work) {
    running.abort();
    running = new AbortController();
    notice.during(doing, async () => {
      last = await work(AbortSignal.any([signal, running.signal]));
      draw(last);
    });
  }

  /** @param {Search} search */
  function draw(search) {
    const more = () => {
      const k = Math.min(MOST_HITS, 4 * search.k);
      run("Looking for more…", async (signal) => {
        const faces = await facesIn(search.photo, k, signal);
        return { ...search, k, faces };
      });
    };
    fill(outcome, ...outcomeOf(search, more, signal));
  }

  const chooser = photoChooser("Choose, drop or paste a photo", signal, ([photo]) => {
    last = null;
    fill(outcome);
    run("Searching…", (signal) => searched(photo, signal));
  });
  if (last) draw(last);
  return [element("h1", {}, "Search"), chooser, notice.line, outcome];
}

/**
 * @param {File} photo
 * @param {number} k
 * @param {AbortSignal} signal
 * @returns {Promise<FaceResult[]>}
 */
async function facesIn(photo, k, signal) {
  if (!photo.size) throw new ApiError("This file is empty.", 400);
  const [{ faces, error }] = (await ask("search", { photo, query: { k }, signal })).results;
  if (error) throw new ApiError(`This file is ${FAILURES[error.split(":")[0]]}.`, 400);
  if (!faces.length) throw new ApiError("No face was found in this photo.", 400);
  return faces;
}

/**
 * The server draws the photo, since browsers lack some formats and turn others differently.
 * @param {File} photo
 * @param {AbortSignal} signal
 * @returns {Promise<Search>}
 */
async function searched(photo, signal) {
  const faces = await facesIn(photo, FIRST_HITS, signal);
  const pages = new Map();
  for (const page of new Set(faces.map((face) => face.page ?? 1))) {
    pages.set(page, await picture("preview", { photo, query: { page }, signal }));
  }
  return { photo, k: FIRST_HITS, faces, pages, chosen: 0, allNearest: false };
}

/**
 * @param {Search} search
 * @param {() => void} more fetches more hits
 * @param {AbortSignal} signal
 */
function outcomeOf(search, more, signal) {
  const verdict = element("h2", { id: "verdict", ariaLive: "polite" });
  const hits = element("div", { id: "hits" });
  const pageOf = (/** @type {FaceResult} */ face) => /** @type {Picture} */ (search.pages.get(face.page ?? 1));

  /** @param {number} place */
  function faceButton(place) {
    const made = element("button", { type: "button", ariaLabel: `Face ${place + 1}` });
    made.onclick = () => {
      search.chosen = place;
      showChosen();
    };
    return made;
  }

  const row = search.faces.map((face, place) => {
    const made = faceButton(place);
    made.append(square(async () => pageOf(face), face.box));
    return made;
  });
  // The row serves the keyboard, so the boxes are no second set of stops.
  const boxes = search.faces.map((_, place) => Object.assign(faceButton(place), { tabIndex: -1 }));
  const frames = [...search.pages.values()].map((page) => {
    /** @type {[Box, HTMLElement][]} */
    const marks = search.faces.flatMap((face, place) => (pageOf(face) === page ? [[face.box, boxes[place]]] : []));
    return { page, frame: marked(page, marks) };
  });

  function showChosen() {
    const face = search.faces[search.chosen];
    for (const [place, each] of [...row.entries(), ...boxes.entries()]) {
      each.ariaPressed = String(place === search.chosen);
    }
    for (const { page, frame } of frames) frame.hidden = page !== pageOf(face);
    const matches = face.hits.filter((hit) => hit.match);
    const others = face.hits.filter((hit) => !hit.match);
    const people = [
      ...Map.groupBy(matches, (hit) => hit.identity ?? hit.person_name ?? hit.person_id ?? hit.face_id).values(),
    ];
    verdict.textContent = verdictOf(face, people);
    verdict.className = matches.length ? "matched" : "";
    const showNearest = () => {
      search.allNearest = true;
      showChosen();
    };
    const nearest = search.allNearest ? others : others.slice(0, NEAREST_SHOWN);
    fill(
      hits,
      ...people.map((its) => personOf(its, signal)),
      face.more_matches && search.k < MOST_HITS && button("Show more matches", more),
      !face.hits.length && element("p", {}, "The gallery has no faces yet."),
      others.length > 0 &&
        element(
          "section",
          { id: "nearest" },
          element("h3", {}, "Nearest faces that do not match"),
          cards(...nearest.map((hit) => faceCard(hit, signal, element("span", {}, nameOf(hit)), scoreOf(hit)))),
          nearest.length < others.length && button("Show more of these", showNearest),
        ),
    );
  }

  const toggle = element("input", { type: "checkbox", checked: onePerPerson });
  toggle.onchange = () => {
    onePerPerson = toggle.checked;
    showChosen();
  };
  showChosen();
  const caution = element("p", { className: "soft" }, "A match is a lead for a person to check.");
  const options = element("label", { className: "inline" }, toggle, "One photo for each person");
  return [
    element("div", { id: "faces", role: "group", ariaLabel: "Faces in the photo" }, ...row),
    verdict,
    element("div", { className: "row spread" }, caution, options),
    element("div", { className: "beside" }, hits, element("div", { id: "probe" }, ...frames.map(({ frame }) => frame))),
  ];
}

/**
 * @param {FaceResult} face
 * @param {Hit[][]} people the matches of each
 */
function verdictOf(face, people) {
  if (!people.length) {
    const fault = REJECTIONS[face.rejected ?? "unreadable"];
    if (face.unreadable) return `This face is ${fault.startsWith("too") ? fault : "too poor"} to match anyone`;
    return face.rejected ? `Nobody matched, but this face is ${fault}` : "Nobody matched";
  }
  const names = [...new Set(people.map(([best]) => nameOf(best)))];
  const listed = names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");
  return `${face.more_matches ? "Over " : ""}${count(people.flat().length, "match", "matches")}: ${listed}`;
}

/**
 * @param {Hit[]} matches of one person, the best first
 * @param {AbortSignal} signal
 */
function personOf(matches, signal) {
  const [best] = matches;
  const name = best.person_id
    ? element("a", { href: address(["person", best.person_id]) }, nameOf(best))
    : nameOf(best);
  const card = (/** @type {Hit} */ hit) =>
    faceCard(
      hit,
      signal,
      scoreOf(hit),
      !hit.identity && hit.person_name !== null && element("span", { className: "tag" }, "Guess"),
      hit.copy_count > 0 && element("small", {}, `and ${count(hit.copy_count, "copy", "copies")}`),
    );
  const heading = element("h3", {}, name, " ", element("small", {}, count(matches.length, "match", "matches")));
  return element("section", { className: "matches" }, heading, cards(...(onePerPerson ? [best] : matches).map(card)));
}

/** @param {Hit} hit */
function scoreOf(hit) {
  return element("small", {}, `Score ${hit.score.toFixed(2)}`);
}
