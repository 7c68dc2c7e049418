// An image at full size, with a tag's heat map on request.

import { getImageUrl } from "./api.js";
import { $, createButton, createImage, h, setChildren, showToast } from "./dom.js";
import { buildLink } from "./router.js";

// Without `tag`, there is no Evidence button.
export function createImageView(image, tag) {
  const smallImage = createImage(getImageUrl(image, "small"), image.name);
  const largeImage = h("img", { alt: "", src: getImageUrl(image, "large"), onerror: () => largeImage.remove() }); // covers the small one
  const evidenceButton = tag && createButton(".overlay", "Evidence", "E", toggleEvidence);
  const element = h("figure.image-view", {}, smallImage, largeImage, h("figcaption", { title: image.path }, image.name), evidenceButton);
  let heatMap = null;

  function toggleEvidence() {
    if (!evidenceButton) return;
    if (heatMap?.isConnected) {
      heatMap.hidden = !heatMap.hidden;
    } else {
      evidenceButton.classList.add("loading");
      heatMap = createImage(getImageUrl(image, "evidence", tag), `Heat map for ${tag}`, { className: "evidence" });
      heatMap.onload = () => evidenceButton.classList.remove("loading");
      heatMap.onerror = () => {
        evidenceButton.classList.remove("loading");
        evidenceButton.ariaPressed = false;
        heatMap.remove();
        showToast("The heat map could not be loaded.", { isError: true });
      };
      element.append(heatMap);
    }
    evidenceButton.ariaPressed = !heatMap.hidden;
  }

  const loaded = Promise.any([smallImage.decode(), largeImage.decode()]).catch(() => {});
  return { element, toggleEvidence, loaded };
}

let keyBindings = {};
export const getViewerKeyBindings = () => keyBindings;

// Each of `choices` holds the arguments of createButton. Its handler runs after the viewer has closed.
export function openViewer(image, { tag = null, choices = [], showsEvidence = true } = {}) {
  const dialog = $("#viewer");
  const imageView = createImageView(image, showsEvidence ? tag : null);
  const close = () => dialog.close();
  keyBindings = { e: imageView.toggleEvidence, z: close };
  const choiceButtons = choices.map(([classSelector, label, shortcut, handler]) => {
    const choose = () => {
      close();
      handler();
    };
    keyBindings[shortcut.toLowerCase()] = choose;
    return createButton(classSelector, label, shortcut, choose);
  });
  const similarLink = h("a.button.quiet", { href: buildLink("search", { like: image.id }) }, "Similar images");
  setChildren(
    dialog,
    tag && h("h1", {}, "Does this image show ", h("mark", {}, tag), "?"),
    imageView.element,
    h("div.actions", {}, similarLink, choiceButtons, createButton(".quiet", "Close", "Esc", close)),
  );
  dialog.onclick = (event) => {
    if (event.target === dialog) close();
  };
  dialog.showModal();
  dialog.focus();
}
