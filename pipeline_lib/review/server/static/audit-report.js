// The result of an audit: precision and missed images, with their intervals.

import { createButton, formatCount, formatNumber, formatPercent, h } from "./dom.js";

const sumField = (strata, field) => strata.reduce((total, stratum) => total + stratum[field], 0);
const isFullyChecked = (strata) => strata.every((stratum) => stratum.shown - stratum.skipped === stratum.photos);

export function createAuditReport(tag, { precision, missed, confirmed, tagged, near, far }, { extendAudit, restartAudit }) {
  const taggedStrata = [confirmed, tagged];
  const untaggedStrata = [near, far];
  const taggedCount = sumField(taggedStrata, "photos");
  const precisionFigure = precision
    ? createFigure("Precision", precision, {
        format: formatPercent,
        maximum: 1,
        caption: `of the ${formatCount(taggedCount, "image")} with this tag really show it`,
        isExact: isFullyChecked(taggedStrata),
      })
    : h("section.figure", {}, h("h2", {}, "Precision"), h("strong", {}, "–"), h("p", {}, "No image had this tag when the audit began."));
  const missedFigure = createFigure("Missed", missed, {
    format: formatNumber,
    maximum: sumField(untaggedStrata, "photos"),
    caption: "images show it, but do not have the tag",
    isExact: isFullyChecked(untaggedStrata),
  });

  const createRow = (name, { photos, shown, yes, skipped }) =>
    h("tr", {}, h("th", {}, name), [photos, shown - skipped, yes].map((value) => h("td", {}, formatNumber(value))));
  const table = h(
    "table",
    {},
    h("tr", {}, ["", "Images", "You checked", "Showed it"].map((title) => h("th", {}, title))),
    confirmed.photos > 0 && createRow("Tagged by your earlier answers", confirmed),
    createRow("Tagged by the model", tagged),
    createRow("Most probable untagged", near),
    createRow("Other untagged", far),
  );
  const hasUnsampledImages = [tagged, near, far].some((stratum) => stratum.shown < stratum.photos);
  return [
    h("div.heading", {}, h("h1", {}, "How good is ", h("mark", {}, tag), "?")),
    h("div.figures", {}, precisionFigure, missedFigure),
    table,
    h("p.hint", {}, "This describes the tags as they were when the audit began. Each interval contains the true value in at least 95 of 100 audits, and narrows as you check more."),
    h(
      "div.actions",
      {},
      hasUnsampledImages && createButton(".primary", "Check more images", null, extendAudit),
      createButton("", "Start a new audit", null, restartAudit),
    ),
  ];
}

function createFigure(title, { value, low, high }, { format, maximum, caption, isExact }) {
  const range = h("div.range", { ariaHidden: true }, h("span.span"), value !== null && h("span.point"));
  for (const [name, position] of Object.entries({ low, high, value })) {
    range.style.setProperty(`--${name}`, `${(100 * position) / (maximum || 1)}%`);
  }
  return h(
    "section.figure",
    {},
    h("h2", {}, title),
    h("strong", {}, value === null ? "?" : format(value)),
    h("p", {}, caption),
    range,
    h("p.hint", {}, isExact ? "Exact: you checked them all" : `95% interval: ${format(low)} to ${format(high)}`),
  );
}
