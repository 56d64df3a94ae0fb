// Enrol: a name and photos, with a verdict for each photo.

import { ApiError, ask, picture } from "../api.js";
import { address, button, element, form } from "../dom.js";
import { Notice, nameField, photoChooser, square } from "../parts.js";
import { count, REJECTIONS } from "../words.js";

/** @param {Visit} visit */
export function enrolView({ signal }) {
  const { input, label } = nameField(signal);
  const rows = element("ul", { id: "verdicts" });
  const submit = element("button", { className: "main", disabled: true }, "Enrol");
  /** @type {((name: string) => Promise<unknown>)[]} one for each photo that has not been sent */
  const waiting = [];

  function showWaiting() {
    submit.disabled = !waiting.length;
    submit.textContent = waiting.length ? `Enrol ${count(waiting.length, "photo")}` : "Enrol";
  }

  /** @param {File} photo */
  function add(photo) {
    const notice = new Notice();
    notice.say("Waiting");
    const words = element("div", {}, element("b", {}, photo.name), notice.line);
    rows.append(
      element(
        "li",
        {},
        square(() => picture("preview", { photo, signal })),
        words,
      ),
    );
    waiting.push((name) => enrol(photo, name, notice));
    showWaiting();
  }

  async function sendAll() {
    const name = input.value;
    const sends = waiting.splice(0);
    showWaiting();
    for (const send of sends) await send(name);
  }

  const chooser = photoChooser("Choose, drop or paste photos", signal, (photos) => photos.forEach(add), true);
  const advice = "Use photos of one person, who has agreed to this. The gallery keeps the photos.";
  input.autofocus = true;
  return [
    element("h1", {}, "Enrol"),
    element("p", { className: "soft" }, advice),
    form(sendAll, label, submit),
    chooser,
    rows,
  ];
}

/**
 * @param {File} photo
 * @param {string} identity
 * @param {Notice} notice gets the verdict
 */
async function enrol(photo, identity, notice, force = false) {
  /** @type {HTMLElement | undefined} */
  let remedy;
  const done = await notice.during("Enrolling…", () =>
    ask("enrol", { photo, query: { identity, force } }).catch((/** @type {ApiError} */ error) => {
      if (error.code === "other_identity") remedy = button("Enrol anyway", () => enrol(photo, identity, notice, true));
      else if (![400, 413, 422].includes(error.status))
        remedy = button("Try again", () => enrol(photo, identity, notice, force));
      const reason = Object.keys(REJECTIONS).find((each) => error.message.includes(`: ${each}.`));
      throw error.code === "poor_face" && reason ? new ApiError(`This face is ${REJECTIONS[reason]}.`, 422) : error;
    }),
  );
  if (done) notice.say("Enrolled as ", element("a", { href: address(["person", done.person_id]) }, done.identity));
  else if (remedy) notice.line.append(" ", remedy);
}
