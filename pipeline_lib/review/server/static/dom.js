// Builds the page from elements and text nodes alone, so that no name is ever parsed as markup.

// The conventional hyperscript helper. `selector` is a tag name with classes, such as "p.hint".
export function h(selector, properties = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  for (const [key, value] of Object.entries(properties)) {
    if (key in element) element[key] = value;
    else element.setAttribute(key, value);
  }
  return setChildren(element, ...children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
  return element;
}

export const $ = (selector) => document.querySelector(selector);
export const formatNumber = (value) => Math.round(value).toLocaleString("en");
export const formatPercent = (value) => `${Math.round(100 * value)}%`;
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;

export function createButton(classSelector, label, shortcut, onclick) {
  return h(`button${classSelector}`, { type: "button", onclick }, label, shortcut && h("kbd", { ariaHidden: true }, shortcut));
}

// Uses aria-disabled, because a focused button with the `disabled` attribute can swallow keyboard events.
export function setDisabled(button, isDisabled) {
  button.ariaDisabled = isDisabled ? "true" : null;
}

export function createNotice(title, text, ...children) {
  return h("section.notice", {}, h("h1", {}, title), h("p", {}, text), ...children);
}

let toastTimer;

export function showToast(text, { isError = false } = {}) {
  const toast = setChildren($("#toast"), text);
  toast.className = isError ? "error" : "";
  toast.hidden = false;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(hideToast, isError ? 12000 : 5000);
}

export function hideToast() {
  $("#toast").hidden = true;
}

// Shows a message in place of an image that fails to load.
export function createImage(url, alt, properties = {}) {
  const image = h("img", { alt, draggable: false, ...properties });
  image.onerror = () => image.replaceWith(h("span.unavailable", {}, "This image cannot be loaded. Its file may have changed since the review started."));
  image.src = url;
  return image;
}
