// Review: suggested merges and doubtful labels, one at a time.

import { ask, routeOf } from "../api.js";
import { button, element, fill, form } from "../dom.js";
import { Notice, nameField, thumbnail } from "../parts.js";
import { count } from "../words.js";

const FACES_A_SIDE = 4;

/**
 * @typedef {object} Question
 * @property {string} key tells it from the other questions
 * @property {string} text
 * @property {{title: string, face?: string, person?: string}[]} sides each shows a face, a person's faces, or both
 * @property {boolean} needsName whether a yes has to come with a name
 * @property {(name: string) => Promise<unknown>} yes
 * @property {() => Promise<unknown>} no
 */

/** @param {Visit} visit */
export function reviewView({ signal }) {
  const notice = new Notice();
  const asked = element("div", { id: "question" });
  /** @type {Set<string>} */
  const skipped = new Set();
  /** @type {Record<string, () => unknown>} by key */
  let actions = {};

  /** Each answer may settle other findings too, so the list is read afresh. */
  async function next() {
    let cursor = null;
    do {
      /** @type {Findings} */
      const page = await ask("review", { query: { cursor }, signal });
      const question = questionsIn(page).find(({ key }) => !skipped.has(key));
      if (question) return show(question, page.total);
      cursor = page.next;
    } while (cursor);
    const left = skipped.size ? "Only what you skipped is left." : "Nothing to review.";
    fill(asked, element("h2", {}, left), element("p", { className: "soft" }, "Each cleanup looks for more."));
  }

  /**
   * @param {Question} question
   * @param {number} total
   */
  function show(question, total) {
    /** @param {() => unknown} answer */
    async function settle(answer) {
      const offered = actions;
      actions = {}; // a key that is pressed twice must not answer the next question
      const isSettled = await notice.during("Saving…", async () => {
        await answer();
        await next();
        return true;
      });
      if (!isSettled) actions = offered;
    }

    const { input, label } = nameField(signal);
    const naming = form(
      () => actions.y && input.value.trim() && settle(() => question.yes(input.value)),
      label,
      element("button", {}, "Merge"),
    );
    naming.hidden = true;
    const askName = () => {
      naming.hidden = false;
      input.focus();
    };
    actions = {
      y: question.needsName ? askName : () => settle(() => question.yes("")),
      n: () => settle(question.no),
      s: () => settle(() => skipped.add(question.key)),
    };
    const choices = Object.entries({ y: "Yes", n: "No", s: "Skip" }).map(([key, word]) => {
      const made = button(word, () => actions[key]?.(), key === "y" ? "main" : "");
      made.ariaKeyShortcuts = key;
      made.append(element("kbd", { ariaHidden: "true" }, key.toUpperCase()));
      return made;
    });
    fill(
      asked,
      element("p", { className: "soft" }, `${count(total, "question")} open`),
      element("h2", {}, question.text),
      element("div", { className: "sides" }, ...question.sides.map((side) => sideOf(side, signal))),
      element("div", { className: "row" }, ...choices),
      naming,
    );
  }

  /** @param {KeyboardEvent} event */
  function onKey(event) {
    const action = actions[event.key.toLowerCase()];
    const isTyping = event.target instanceof HTMLInputElement;
    if (!action || isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  document.addEventListener("keydown", onKey, { signal });
  notice.during("Loading…", next);
  return [element("h1", {}, "Review"), element("div", { ariaLive: "polite" }, asked), notice.line];
}

/**
 * @param {Question["sides"][0]} side
 * @param {AbortSignal} signal
 */
function sideOf({ title, face, person }, signal) {
  const faces = element("div", { className: "few" }, face ? thumbnail(face, signal) : null);
  if (person) {
    ask("photos", { query: { person, limit: FACES_A_SIDE }, signal }).then(
      (/** @type {{photos: ListedPhoto[]}} */ { photos }) => {
        const others = photos.map((photo) => photo.face_ids[0]).filter((id) => id !== face);
        faces.append(...others.slice(0, FACES_A_SIDE - faces.children.length).map((id) => thumbnail(id, signal)));
      },
      () => {}, // the question can be answered from the one face
    );
  }
  return element("section", {}, element("h3", {}, title), faces);
}

/**
 * @param {Findings} findings
 * @returns {Question[]}
 */
function questionsIn(findings) {
  const changeFace = (/** @type {string} */ face, /** @type {object} */ change) => ask(`faces/${face}`, { change });
  const name = (/** @type {string} */ who, /** @type {string} */ name) =>
    ask(routeOf("people", who), { change: { name }, query: { force: true } });
  const twice = findings.same_person.map(({ identities: [a, b], faces }) => ({
    key: faces.join(),
    text: `Are these the same person? They would be named ${a}.`,
    sides: [a, b].map((each, side) => ({ title: each, face: faces[side], person: each })),
    needsName: false,
    yes: () => ask(routeOf("identities", b), { change: { name: a }, query: { force: true } }),
    no: () => changeFace(faces[1], { not_person: a }),
  }));
  const misfits = findings.misfit_faces.map(({ face_id, identity, suggested }) => ({
    key: face_id,
    text: `Is this ${identity}?${suggested ? ` If not, it becomes ${suggested}.` : ""}`,
    sides: [
      { title: "This face", face: face_id },
      ...[identity, suggested].flatMap((each) => (each ? { title: each, person: each } : [])),
    ],
    needsName: false,
    yes: () => changeFace(face_id, { identity }),
    no: () => changeFace(face_id, suggested ? { identity: suggested } : { not_person: identity }),
  }));
  const merges = findings.likely_merges.map(({ people, faces }) => ({
    key: faces.join(),
    text: "Are these the same person?",
    sides: people.map((each, side) => ({
      title: each.name ?? "Unnamed person",
      face: faces[side],
      person: each.person_id,
    })),
    needsName: !people[0].name,
    yes: async (/** @type {string} */ typed) => {
      if (!people[0].name) await name(people[0].person_id, typed);
      await name(people[1].person_id, people[0].name ?? typed);
    },
    no: () => changeFace(faces[1], { not_person: people[0].person_id }),
  }));
  return [...twice, ...misfits, ...merges];
}
