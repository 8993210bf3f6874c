export const $ = (selector) => document.querySelector(selector);

/** An element, as in tag("p.text", "words"). Strings among its children become text, never markup. */
export function tag(name, ...children) {
  const [kind, ...classes] = name.split(".");
  const element = document.createElement(kind);
  element.classList.add(...classes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const number = (count) => count.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
