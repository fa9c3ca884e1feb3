// Looks at each framed report as it opens, with every disclosure opened, and filtered. Leaves JSON in <output>.

function look(page) {
  const texts = (selector) => [...page.querySelectorAll(selector)].map((element) => element.textContent);
  return {
    text: page.querySelector("main").textContent,
    tags: [...new Set([...page.querySelectorAll("main *")].map((element) => element.localName))],
    elements: page.querySelectorAll("*").length,
    tiles: Object.fromEntries([...page.querySelectorAll(".tile")].map((t) => [t.id, t.querySelector("b").textContent])),
    jobs: texts(".job > summary b"),
    boxes: texts(".cluster text:first-of-type"),
    fallbacks: texts(".cluster.fallback text.soft"),
    repeats: texts(".repeat text"),
    tasks: texts("#timeline .task").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  };
}

function read(page) {
  const opening = look(page);
  const search = page.querySelector("input");
  if (search) {
    search.value = "JOB-42";
    search.dispatchEvent(new Event("input"));
  }
  for (let closed; (closed = page.querySelector("details:not([open])")); ) {
    closed.open = true;
    closed.dispatchEvent(new Event("toggle"));
  }
  for (const button of page.querySelectorAll("#jobs button:not([hidden])")) button.click();
  return { opening, unfolded: look(page) };
}

onload = () => {
  const output = document.createElement("output");
  const frames = [...document.querySelectorAll("iframe")];
  output.textContent = JSON.stringify(Object.fromEntries(frames.map((f) => [f.name, read(f.contentDocument)])));
  document.body.replaceChildren(output);
};
