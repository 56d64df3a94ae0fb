// Building elements. Names and paths only ever become text nodes or attribute values.

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[Tag], "style">>} properties
 * @param {Child[]} children
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return /** @type {HTMLElementTagNameMap[Tag]} */ (made);
}

/**
 * Replaces an element's children. Those that are null or false are left out.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  parent.replaceChildren(...children.filter((child) => child !== null && child !== false && child !== undefined));
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 */
export function button(label, onclick, className = "") {
  return element("button", { type: "button", className, onclick }, label);
}

/**
 * A form that calls `submitted` in place of loading a page.
 * @param {() => unknown} submitted
 * @param {Child[]} children
 */
export function form(submitted, ...children) {
  const made = element("form", { className: "row" }, ...children);
  made.onsubmit = (event) => {
    event.preventDefault();
    submitted();
  };
  return made;
}

/** @param {Query} query */
export function queryString(query) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined && value !== "");
  return given.length ? `?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : "";
}

/**
 * The address of a view.
 * @param {string[]} path
 * @param {Query} query
 */
export function address(path, query = {}) {
  return `#/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;
}

/**
 * @param {string} name
 * @param {string} text
 * @param {string} type
 */
export function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
