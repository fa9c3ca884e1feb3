// The panel that tells all about one task, cluster, shard, variant or job, and the buttons that open it.
// A view is a function that returns {title, subtitle, content}.

const PANEL = html("dialog", { "aria-labelledby": "panel-title" });
const FILLS_THE_SCREEN = matchMedia("(max-width: 700px)");
const visit = { trail: [], opener: null };

function openPanel(view, opener) {
  if (!PANEL.contains(opener)) {
    visit.opener?.classList.remove("chosen");
    opener.classList.add("chosen");
    Object.assign(visit, { trail: [], opener });
  }
  visit.trail.push(view);
  drawPanel();
}

function drawPanel() {
  const { title, subtitle, content } = visit.trail.at(-1)();
  const heading = html("h2", { id: "panel-title", tabindex: -1 }, title);
  const goBack = () => {
    visit.trail.pop();
    drawPanel();
  };
  const back = visit.trail.length > 1 && html("button", { onclick: goBack }, "Back");
  const close = html("button", { onclick: closePanel }, "Close");
  refill(PANEL, html("header", {}, heading, back, close), html("div", {}, subtitle && html("p", {}, subtitle), content));
  if (!PANEL.open) PANEL[FILLS_THE_SCREEN.matches ? "showModal" : "show"]();
  PANEL.scrollTop = 0;
  heading.focus();
}

function closePanel() {
  PANEL.close();
  visit.opener.classList.remove("chosen");
  visit.opener.focus({ preventScroll: true });
}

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
