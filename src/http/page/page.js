// Fetches the page again and swaps its content in. When the agent stops answering, says since when.
"use strict";

const PERIOD_MS = 1500;
const TIMEOUT_MS = 4000;
let lastAnswer = new Date();

async function refresh() {
  const banner = document.getElementById("unreachable");
  try {
    const response = await fetch(location.pathname, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (!response.ok) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    swap(document.querySelector("main"), page.querySelector("main"));
    document.title = page.title;
    lastAnswer = new Date();
    banner.hidden = true;
  } catch {
    banner.textContent =
      `This page is stale: its agent has not answered since ${lastAnswer.toLocaleTimeString()}. Any other agent serves it too.`;
    banner.hidden = false;
    document.title = "stale · attache";
  }
  setTimeout(refresh, PERIOD_MS);
}

// Parts that have not changed stay in place, and so keep their scroll position and any selected text.
function swap(shown, fresh) {
  const parts = [...fresh.children];
  if (parts.length !== shown.children.length) return shown.replaceChildren(...parts);
  parts.forEach((part, position) => {
    if (!part.isEqualNode(shown.children[position])) shown.children[position].replaceWith(part);
  });
}

setTimeout(refresh, PERIOD_MS);
