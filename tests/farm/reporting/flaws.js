// What a reader would find wrong with the page as it is laid out now.
() => {
  const flaws = new Set();
  const root = document.documentElement;
  if (root.scrollWidth > root.clientWidth) flaws.add("the page scrolls sideways");
  for (const box of document.querySelectorAll("section, .tile, .table, dialog[open]")) {
    if (box.scrollWidth > box.clientWidth + 1) flaws.add(`too wide for its box: ${box.textContent.slice(0, 60)}`);
  }
  for (const root of document.querySelectorAll("main, dialog[open]")) {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const range = document.createRange();
    while (walker.nextNode()) {
      const [text, holder] = [walker.currentNode, walker.currentNode.parentElement];
      if (!text.data.trim() || !holder.checkVisibility()) continue;
      if (/undefined|NaN|null|Infinity|\[object|^(true|false)$/.test(text.data)) flaws.add(`a missing value: ${text.data}`);
      const scale = holder.getScreenCTM?.().a ?? 1;
      if (parseFloat(getComputedStyle(holder).fontSize) * scale < 11) flaws.add(`too small: ${text.data}`);
      // A long name or path may have to break somewhere.
      for (const word of text.data.matchAll(/(?<=^|\s)[A-Za-z]{2,12}(?=$|\s)/g)) {
        range.setStart(text, word.index);
        range.setEnd(text, word.index + word[0].length);
        if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) flaws.add(`a broken word: ${word[0]}`);
      }
    }
  }
  return [...flaws];
};
