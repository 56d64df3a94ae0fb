// People: everyone in the gallery, most photographed first.

import { address, element, fill } from "../dom.js";
import { cards, paged, thumbnail } from "../parts.js";
import { count } from "../words.js";

const PAGE = 60;

/** @param {Visit} visit */
export function peopleView({ query, signal }) {
  const part = element("input", { type: "search", value: query.get("q") ?? "", maxLength: 512 });
  const unnamed = element("input", { type: "checkbox", checked: query.has("unnamed") });
  const total = element("p", { className: "soft", role: "status" });
  const results = element("div");
  let running = new AbortController();

  function list() {
    running.abort();
    running = new AbortController();
    const listing = AbortSignal.any([signal, running.signal]);
    const filter = { q: part.value.trim(), unnamed: unnamed.checked || null };
    history.replaceState(null, "", address(["people"], filter));
    const people = cards();
    people.classList.add("people");
    const more = paged("people", { ...filter, limit: PAGE }, listing, (page) => {
      people.append(.../** @type {Person[]} */ (page.people).map((person) => personCard(person, listing)));
      const none = filter.q || filter.unnamed ? "Nobody fits." : "The gallery has no people yet.";
      const waiting = page.all_grouped ? "" : " Some new faces have not been sorted into people yet.";
      total.textContent = (page.total ? `${count(page.total, "person", "people")}.` : none) + waiting;
    });
    fill(results, people, more);
  }

  part.oninput = list;
  unnamed.onchange = list;
  list();
  const filters = [
    element("label", {}, "Name", part),
    element("label", { className: "inline" }, unnamed, "Only unnamed"),
  ];
  return [element("h1", {}, "People"), element("div", { className: "row" }, ...filters), total, results];
}

/**
 * @param {Person} person
 * @param {AbortSignal} signal
 */
function personCard(person, signal) {
  const name = element("span", { className: person.name ? "" : "soft" }, person.name ?? "Unnamed");
  const photos = element("small", {}, count(person.photos, "photo"));
  const href = address(["person", person.person_id]);
  return element("li", {}, element("a", { href }, thumbnail(person.face_id, signal), name, photos));
}
