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
    keepingSelection(() => swap(document.querySelector("main"), page.querySelector("main")));
    document.title = page.title;
    lastAnswer = new Date();
    banner.hidden = true;
  } catch {
    banner.textContent =
      `This page is stale: its agent has not answered since ${lastAnswer.toLocaleTimeString()}. Each host in the table links to the same page on its own agent.`;
    banner.hidden = false;
    document.title = "stale · attache";
    Object.assign(document.getElementById("verdict"), { className: "verdict bad", textContent: "? stale" });
    document.getElementById("updated")?.replaceChildren(`before ${lastAnswer.toLocaleTimeString()}`);
    const summary = document.getElementById("summary");
    if (summary) summary.hidden = true;
  }
  setTimeout(refresh, PERIOD_MS);
}

// A selection is lost when its row moves or its text changes, so it is made again.
function keepingSelection(change) {
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  change();
  if (isCollapsed || !anchorNode.isConnected || !focusNode.isConnected) return;
  const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
  getSelection().setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
}

// Changes only what differs, so that scroll positions and opened details stay.
function swap(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    shown.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of shown.getAttributeNames()) if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const parts = [...fresh.childNodes];
  const ids = new Set(parts.map((part) => part.id));
  for (const old of [...shown.children]) if (old.id && !ids.has(old.id)) old.remove();
  parts.forEach((part, position) => {
    const same = part.id && [...shown.children].find((child) => child.id === part.id);
    if (same && same !== shown.childNodes[position]) shown.insertBefore(same, shown.childNodes[position]);
    const old = shown.childNodes[position];
    if (old?.nodeName === part.nodeName && old.id === part.id) swap(old, part);
    else shown.insertBefore(part, old ?? null);
  });
  while (shown.childNodes.length > parts.length) shown.lastChild.remove();
}

setTimeout(refresh, PERIOD_MS);
