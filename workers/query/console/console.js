// Names and paths only ever become text nodes.
const byId = (id) => document.getElementById(id);
let photo = null;
let searches = 0; // so that a slow answer cannot replace a newer one

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== null));
  return made;
}

async function api(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(`v1/${path}`, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (reply.status === 401) byId("login").hidden = false;
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

const json = async (path, options) => (await api(path, options)).json();
const reported = (work) => (...values) => work(...values).catch((error) => (byId("message").textContent = error.message));
const spaced = (reason) => reason.replaceAll("_", " ");

function thumbnail(face) {
  const image = element("img", { alt: "", onload: () => URL.revokeObjectURL(image.src) });
  api(`faces/${face.face_id}/crop`)
    .then(async (reply) => (image.src = URL.createObjectURL(await reply.blob())))
    .catch((error) => (image.title = error.message));
  return image;
}

function path(uri) {
  return element("small", { title: uri }, uri.split("/").slice(-2).join("/"));
}

function showHits(face) {
  const matches = face.hits.filter((hit) => hit.match).length;
  const fault = face.rejected ? ` This face is poor (${spaced(face.rejected)}).` : "";
  byId("verdict").textContent =
    (face.unreadable && !matches
      ? "This face is too poor to match anyone."
      : `At or above the threshold of ${face.threshold.toFixed(3)}: ${matches || "none"}.${fault}`) +
    (matches ? " A match is a lead for a person to check." : "");
  byId("hits").replaceChildren(
    ...face.hits.map((hit) =>
      element(
        "li",
        { className: hit.match ? "match" : "" },
        thumbnail(hit),
        element("b", {}, `${hit.score.toFixed(3)} ${hit.match ? "match" : "no match"}`),
        element("span", {}, hit.identity ?? (hit.person_name ? `${hit.person_name}?` : "unlabelled")),
        path(hit.photo),
        hit.copies ? element("small", {}, `and ${hit.copy_count} more of the same picture`) : null,
      ),
    ),
  );
}

async function showProbe(file, faces) {
  const image = element("img", { src: URL.createObjectURL(file), alt: "The photo that was searched" });
  // A browser cannot draw every format that the worker reads. The faces are then plain buttons.
  const shown = await image.decode().then(() => true, () => false);
  URL.revokeObjectURL(image.src);
  const buttons = faces.map((face, number) => {
    const button = element("button", { type: "button" }, `Face ${number + 1}`);
    const [left, top, right, bottom] = face.box.map((at, side) => (100 * at) / (side % 2 ? image.naturalHeight : image.naturalWidth));
    if (shown) Object.assign(button.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
    button.onclick = () => {
      buttons.forEach((other) => (other.ariaPressed = other === button));
      showHits(face);
    };
    return button;
  });
  byId("probe").className = shown ? "shown" : "";
  byId("probe").replaceChildren(...(shown ? [image] : []), ...buttons);
  buttons[0]?.click();
}

const search = reported(async (file) => {
  if (!file) return;
  photo = file;
  const mine = ++searches;
  for (const id of ["message", "verdict", "hits", "probe"]) byId(id).replaceChildren();
  const [result] = (await json(byId("people").checked ? "identify" : "search", { method: "POST", body: file })).results;
  if (mine !== searches) return;
  await showProbe(file, result.faces);
  if (!result.faces.length) throw new Error(result.error ?? "No face was found in this photo.");
});

const showExamples = reported(async (kind, reason) => {
  const { faces = [], photos = [] } = await json(`${kind}/${reason}`);
  byId("examples").replaceChildren(
    ...faces.map((face) => element("li", {}, thumbnail(face), element("span", {}, face.identity ?? ""), path(face.photo))),
    ...photos.map((failed) => element("li", {}, path(failed.photo), element("span", {}, failed.error))),
  );
});

const showStatus = reported(async () => {
  const status = await json("status");
  const figures = { photos: status.photos, faces: status.faces, identities: status.identities, unindexed: status.unindexed_faces, index: status.index, model: status.model ?? "none" };
  byId("status").replaceChildren(
    ...Object.entries(figures).map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value.toLocaleString()))),
  );
  const buttons = [["rejections", "Rejected faces"], ["failures", "Failed photos"]].flatMap(([kind, title]) =>
    Object.entries(status[kind]).map(([reason, count]) =>
      element("button", { onclick: () => showExamples(kind, reason) }, `${title}: ${spaced(reason)} (${count.toLocaleString()})`),
    ),
  );
  byId("reasons").replaceChildren(...(buttons.length ? buttons : ["No face was rejected, and no photo failed."]));
});

byId("file").onchange = (event) => search(event.target.files[0]);
byId("people").onchange = () => search(photo);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  search(event.dataTransfer.files[0]);
};
document.onpaste = (event) => search(event.clipboardData.files[0]);
byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("login").hidden = true;
  byId("message").textContent = "";
  showStatus();
  search(photo);
};
window.onfocus = () => showStatus();
showStatus();
