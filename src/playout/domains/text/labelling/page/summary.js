import { counted, number, tag } from "./dom.js";

const percent = (share) => `${Math.round(100 * share)}%`;
const range = ({ interval }) => (interval ? `${percent(interval[0])} to ${percent(interval[1])}` : "");

/** The estimate as a dot on its interval, and chance as a tick. */
function track(share) {
  const [low, high] = share.interval ?? [share.value, share.value];
  const element = tag("span.track", tag("i.interval"), tag("i.chance"), tag("i.value"));
  for (const [name, x] of Object.entries({ low, high, chance: share.chance, value: share.value }))
    element.style.setProperty(`--${name}`, `${100 * x}%`);
  return element;
}

function shares(title, caption, list, noun, look) {
  const rows = list.map((share) => {
    const reading = share.lean ? (share.lean > 0 ? "Above chance" : "Below chance") : "No clear difference";
    return tag(
      "li",
      tag("span", share.name, tag("small", counted(share.cases, noun))),
      track(share),
      tag("span.figure", tag("b", percent(share.value)), tag("small", range(share))),
      tag(`span.${look(share.lean)}`, reading, tag("small", `Chance is ${percent(share.chance)}`)),
    );
  });
  return [tag("h2", title), tag("p.soft", caption), rows.length ? tag("ul.shares", rows) : tag("p", "None yet.")];
}

function comparison(wins) {
  const [ours, theirs] = wins.rivals.map((name) => tag("bdi", name));
  const claim = ["is not clearly different from", "is preferred to", "is less liked than"].at(wins.lean);
  const interval = wins.interval ? ` (95% interval ${range(wins)})` : "";
  return tag(
    "div.verdict",
    tag("h2", ours, ` ${claim} `, theirs),
    tag("p", tag("b", percent(wins.value)), ` win rate${interval}, over ${counted(wins.cases, "comparison")}.`),
    track(wins),
    tag("p.soft", "“About the same” and “all bad” each count as half a win."),
  );
}

function labellers(list) {
  const head = ["Name", "Labels", "Median time", "Agrees with others"].map((name) => tag("th", name));
  const rows = list.map(({ name, by_model, labels, seconds, agreement, leans }) =>
    tag(
      "tr",
      tag("td", tag("bdi", name), by_model && " (model)", leans.map((lean) => tag("small.warn", lean))),
      tag("td", number(labels)),
      tag("td", `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`),
      tag("td", agreement ? `${percent(agreement.value)} of ${number(agreement.cases)}` : "–"),
    ),
  );
  return [tag("h2", "Labellers"), tag("table", tag("thead", tag("tr", head)), tag("tbody", rows))];
}

export function summaryOf(found, state) {
  const verdicts = Object.entries(found.verdicts).map(([name, count]) => tag("li", tag("b", number(count)), name));
  return [
    tag("h1", state.done ? "All the labels are in. Thank you." : "Summary"),
    found.comparison ? comparison(found.comparison) : "",
    state.blind && !found.comparison ? tag("p.soft", "The win rate appears after the last label.") : "",
    tag("ul.counts", verdicts),
    ...shares(
      "Agreement",
      "Some questions are asked twice. These are the pairs of answers that both chose a response, with 95% intervals.",
      found.agreement,
      "pair",
      (lean) => ["soft", "good", "warn"].at(lean),
    ),
    ...shares(
      "Position and length",
      "The order is random, so a lean toward a position is a bias; the test allows for there being several. " +
        "A lean toward length may be a real preference.",
      found.biases,
      "choice",
      (lean) => (lean ? "warn" : "soft"),
    ),
    ...(found.labellers.length ? labellers(found.labellers) : []),
  ];
}
