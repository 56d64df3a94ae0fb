// The API's codes and counts in users' words.

/** Why a face was not indexed. Each completes "This face is …". @type {Record<string, string>} */
export const REJECTIONS = {
  too_small: "too small",
  blurry: "too blurred",
  extreme_pose: "turned too far away",
  bad_exposure: "too dark or too bright",
  low_confidence: "perhaps not a face",
  cut_off: "cut off by the photo's edge",
  unreadable: "too covered or damaged",
  too_many_faces: "past the first 1,000 in its photo",
};

/** Why a file could not be read. Each completes "This file is …". @type {Record<string, string>} */
export const FAILURES = {
  empty: "empty",
  not_an_image: "not a photo in a known format",
  corrupt: "damaged",
  too_large: "too large",
  bad_name: "named with invalid characters",
  unreadable: "out of reach",
  archived: "in cold storage",
  crashed: "more than the reader could handle",
};

/**
 * Such as "1 match" or "1,200 matches".
 * @param {number} number
 * @param {string} one
 */
export function count(number, one, many = `${one}s`) {
  return `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
}

/** @param {Named} face */
export function nameOf(face) {
  return face.identity ?? face.person_name ?? "Unnamed person";
}

/**
 * A file's name and its folder's.
 * @param {string} uri
 */
export function shortPath(uri) {
  return uri.startsWith("upload://") ? "Enrolled photo" : uri.split("/").slice(-2).join("/");
}

/** @param {string} time in ISO form */
export function dayOf(time) {
  return new Date(time).toLocaleDateString("en-GB", { dateStyle: "long" });
}
