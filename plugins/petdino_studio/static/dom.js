// DOM and formatting helpers. Users' strings enter the page only as text nodes, so they are never parsed as HTML.

export const $ = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (value, min, max) => Math.max(min, Math.min(value, max));
