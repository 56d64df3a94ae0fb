// Gallery: counts, the error rate, recent jobs, and everything that was left out.

import { ask, picture } from "../api.js";
import { address, element } from "../dom.js";
import { cards, faceCard, paged, square } from "../parts.js";
import { count, FAILURES, REJECTIONS, shortPath } from "../words.js";

const PAGE = 50;

/** @type {Record<string, string>} */
const DEEDS = {
  edited: "changed photos or names",
  erased: "erased faces",
  grouped: "sorted faces into people",
  indexed: "sped up searches",
  calibrated: "measured the error rate",
  tidied: "tidied files",
};

/** @param {Visit} visit */
export async function galleryView({ path, signal }) {
  /** @type {[Status, {total: number}]} */
  const [status, people] = await Promise.all([
    ask("status", { signal }),
    ask("people", { query: { limit: 1 }, signal }),
  ]);
  const leftOut = leftOutOf(status);
  const chosen = leftOut.find((each) => each.path.join() === path.join());
  if (chosen) return leftOutView(chosen, signal);

  const figures = {
    Photos: status.photos,
    "Searchable faces": status.faces,
    People: people.total,
    Names: status.identities,
  };
  const figure = (/** @type {[string, number]} */ [name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value.toLocaleString("en")));
  const links = leftOut.map((each) =>
    element("li", {}, element("a", { href: address(["gallery", ...each.path]) }, each.title)),
  );
  const jobs = element("ul", { id: "jobs" });
  const moreJobs = paged("jobs", {}, signal, (page) => jobs.append(...page.jobs.map(jobLine)));
  return [
    element("h1", {}, "Gallery"),
    element("dl", { className: "figures" }, ...Object.entries(figures).map(figure)),
    element("h2", {}, "Error rate"),
    element("p", {}, errorRateOf(status)),
    !status.erasures_purged &&
      element("p", {}, "Erased faces are out of every answer, and wait for a cleanup to remove their last traces."),
    element("h2", {}, "Left out"),
    links.length ? element("ul", { id: "left-out" }, ...links) : element("p", {}, "Nothing was left out."),
    element("h2", {}, "Recent jobs"),
    jobs,
    moreJobs,
    element("p", {}, element("a", { href: "docs" }, "The HTTP API"), ` · Model: ${status.model ?? "none"}`),
  ];
}

/** @param {Status} status */
function errorRateOf({ fpir, threshold_basis, true_match_rate }) {
  return [
    `About 1 in ${Math.round(1 / fpir).toLocaleString("en")} searches for a stranger finds a false match.`,
    threshold_basis === "pack" ? "The gallery is too small to measure that, so a careful setting is in use." : "",
    true_match_rate === null
      ? ""
      : `About ${Math.round(100 * true_match_rate)}% of searches for a named person find them.`,
  ].join(" ");
}

/** @param {JobRecord} job */
function jobLine({ time, photos, faces, did }) {
  const removed = did.includes("erased") ? "erased" : "removed";
  const change = (/** @type {number} */ number, /** @type {string} */ noun) =>
    number ? [`${number > 0 ? "added" : removed} ${count(Math.abs(number), noun)}`] : [];
  const counts = [...change(photos, "photo"), ...change(faces, "face")];
  const isCounted = (/** @type {string} */ deed) => counts.length && ["edited", "erased"].includes(deed);
  const deeds = did.filter((deed) => !isCounted(deed)).map((deed) => DEEDS[deed]);
  const when = new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
  return element(
    "li",
    {},
    element("time", { dateTime: time, className: "soft" }, when),
    " ",
    [...counts, ...deeds].join(", "),
  );
}

/** @typedef {{path: string[], title: string, route: string, query?: Query}} LeftOut */

/**
 * @param {Status} status
 * @returns {LeftOut[]}
 */
function leftOutOf({ photos_by_status: { no_face }, rejections, failures }) {
  /**
   * @param {string} kind
   * @param {Record<string, number>} counts
   * @param {string} noun
   * @param {Record<string, string>} words
   */
  const listed = (kind, counts, noun, words) =>
    Object.entries(counts).map(([reason, number]) => ({
      path: [kind, reason],
      title: `${count(number, noun)}: ${words[reason]}`,
      route: `${kind}/${reason}`,
    }));
  const faceless = { path: ["no-face"], route: "photos", query: { no_face: true } };
  return [
    ...(no_face ? [{ ...faceless, title: `${count(no_face, "photo")}: no face was found` }] : []),
    ...listed("rejections", rejections, "face", REJECTIONS),
    ...listed("failures", failures, "file", FAILURES),
  ];
}

/**
 * @param {LeftOut} leftOut
 * @param {AbortSignal} signal
 */
function leftOutView({ path: [kind], title, route, query }, signal) {
  /** @param {{photo: string, error?: string}} listed */
  function photoItem({ photo: uri, error }) {
    if (error) return element("li", {}, uri, element("small", {}, error.replace(/^\w+: /, "")));
    const shown = square(() => picture("photo/picture", { query: { uri }, signal }));
    return element(
      "li",
      {},
      element("a", { href: address(["photo"], { uri }) }, shown, element("small", {}, shortPath(uri))),
    );
  }

  const list = kind === "failures" ? element("ul", { className: "files" }) : cards();
  const more = paged(route, { ...query, limit: PAGE }, signal, ({ faces = [], photos = [] }) =>
    list.append(...faces.map((/** @type {StoredFace} */ face) => faceCard(face, signal)), ...photos.map(photoItem)),
  );
  return [
    element("h1", {}, title),
    element("p", {}, element("a", { href: address(["gallery"]) }, "Back to the gallery")),
    list,
    more,
  ];
}
