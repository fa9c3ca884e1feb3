// The panel that tells all about one task, cluster, shard, variant or job, and the buttons that open it.
// A view is a function that returns {title, subtitle, content}.

const PANEL = html("dialog", { "aria-labelledby": "panel-title" });
const FILLS_THE_SCREEN = matchMedia("(max-width: 700px)");
// Each page of the trail keeps its elements, so going back finds it as it was left.
const visit = { trail: [], opener: null, isLeavingHistory: false };

function openPanel(view, opener) {
  if (PANEL.contains(opener)) {
    Object.assign(visit.trail.at(-1), { focus: opener, scroll: scrollsInPanel() });
  } else {
    visit.opener?.classList.remove("chosen");
    opener.classList.add("chosen");
    Object.assign(visit, { trail: [], opener });
  }
  const { title, subtitle, content } = view();
  const heading = html("h2", { id: "panel-title", tabindex: -1 }, title);
  const back = visit.trail.length && html("button", { onclick: goBack }, "Back");
  const header = html("header", {}, heading, back, html("button", { onclick: closePanel }, "Close"));
  const body = html("div", {}, subtitle && html("p", {}, subtitle), content);
  visit.trail.push({ elements: [header, body], focus: heading, scroll: [[PANEL, 0, 0]] });
  showPage();
}

const scrollsInPanel = () => [PANEL, ...PANEL.querySelectorAll(".scroll")].map((each) => [each, each.scrollLeft, each.scrollTop]);

function showPage() {
  const { elements, focus, scroll } = visit.trail.at(-1);
  refill(PANEL, elements);
  if (!PANEL.open) PANEL[FILLS_THE_SCREEN.matches ? "showModal" : "show"]();
  focus.focus({ preventScroll: true });
  for (const [element, left, top] of scroll) element.scrollTo(left, top);
  enterHistory();
}

function goBack() {
  visit.trail.pop();
  if (visit.trail.length) showPage();
  else closePanel();
}

function closePanel() {
  PANEL.close();
  visit.opener.classList.remove("chosen");
  visit.opener.focus({ preventScroll: true });
  if (history.state?.isPanel && !visit.isLeavingHistory) {
    visit.isLeavingHistory = true;
    history.back();
  }
}

// A panel that fills the screen looks like a page, so the browser's Back must not leave the report.
function enterHistory() {
  if (PANEL.matches(":modal") && !history.state?.isPanel && !visit.isLeavingHistory) history.pushState({ isPanel: true }, "");
}

addEventListener("popstate", () => {
  const wasOurs = visit.isLeavingHistory;
  visit.isLeavingHistory = false;
  if (wasOurs) enterHistory();
  else if (PANEL.matches(":modal")) goBack();
});

// Android's Back is given to a modal dialog as a request to close.
PANEL.addEventListener("cancel", (event) => {
  event.preventDefault();
  if (event.cancelable) goBack();
  else closePanel();
});

document.addEventListener("keydown", (event) => {
  const isClearingASearch = event.target.type === "search" && event.target.value;
  if (event.key !== "Escape" || !PANEL.open || isClearingASearch) return;
  event.preventDefault();
  closePanel();
});

const opens = (view, attributes, ...children) =>
  html("button", { ...attributes, onclick: (event) => openPanel(view, event.currentTarget) }, children);
const link = (view, ...children) => opens(view, { class: "link" }, children);

const swatch = (job) => html("span", { class: "swatch", style: `background:${job.colour}` });
const jobLink = (job) => link(() => jobView(job), swatch(job), named(job.name));
const variantLink = (variant) => link(() => variantView(variant), named(variant.name));
const shardLink = (shard) => link(() => shardView(shard), code(short(shard.digest)));
const clusterLink = (cluster, text = `Cluster ${cluster.place}`) => link(() => clusterView(cluster), text);
const whereIs = (variant) => [jobLink(variant.job), soft(" · "), variantLink(variant)];
