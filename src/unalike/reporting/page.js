// Draws the charts, and pages the long tables. Users' text is only ever set as textContent.
"use strict";

const MOST_PRINTED = 300;
const AXIS = {
  automargin: true, ticks: "", zeroline: false, zerolinecolor: "#8b96a3", gridcolor: "#edf0f3",
  linecolor: "#dfe4ea", exponentformat: "power", title: { standoff: 10, font: { size: 12 } },
};
const TEMPLATE = {
  layout: {
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5a6673" },
    margin: { l: 10, r: 16, t: 12, b: 10, pad: 4 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", traceorder: "normal" },
    barmode: "stack",
    bargap: 0.35,
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: "#c5cdd6", font: { color: "#1f2933" } },
    xaxis: AXIS,
    yaxis: AXIS,
  },
};
const CONFIG = {
  responsive: true, displaylogo: false, showTips: false,
  modeBarButtons: [["resetScale2d", "toImage"]], toImageButtonOptions: { scale: 2 },
};

const contentOf = (parent) => JSON.parse(parent.querySelector("script").textContent);

async function draw(figure) {
  const { layout, frames } = contentOf(figure);
  const slider = figure.closest("section").querySelector(".slider input");
  const show = () => {
    const [caption, data] = frames[slider ? slider.valueAsNumber : 0];
    if (slider) slider.previousElementSibling.textContent = caption;
    return Plotly.react(figure.querySelector(".chart"), data, { ...layout, template: TEMPLATE }, CONFIG);
  };
  slider?.addEventListener("input", show);
  await show();
}

function paginate(box) {
  const rows = contentOf(box), body = box.querySelector("tbody"), size = body.rows.length;
  const kinds = [...box.querySelectorAll("th")].map((heading) => heading.className);
  const search = box.querySelector("input"), [previous, next] = box.querySelectorAll("button");
  const words = rows.map((row) => row.filter((_, i) => kinds[i] === "text").join("\n").toLowerCase());
  let found = rows, start = 0;

  function show(from = start, count = size) {
    const shown = found.slice(from, from + count);
    body.replaceChildren();
    for (const row of shown) {
      const line = body.insertRow();
      row.forEach((text, i) => Object.assign(line.insertCell(), { className: kinds[i], textContent: text }));
    }
    const [first, last, all] = [from + 1, from + shown.length, found.length].map((n) => n.toLocaleString("en"));
    box.querySelector("output").textContent = shown.length ? `${first} to ${last} of ${all}` : "None found";
    previous.disabled = from === 0;
    next.disabled = from + count >= found.length;
  }

  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    found = rows.filter((_, i) => words[i].includes(wanted));
    show((start = 0));
  });
  for (const button of [previous, next]) {
    button.addEventListener("click", () => show((start += size * button.value)));
  }
  addEventListener("beforeprint", () => found.length <= MOST_PRINTED && show(0, MOST_PRINTED));
  addEventListener("afterprint", () => show());
  show();
}

async function drawAll() {
  for (const figure of document.querySelectorAll("figure")) {
    // The pause lets the verdict be read, and the page scroll, meanwhile.
    await new Promise((resume) => setTimeout(resume));
    await draw(figure);
  }
  document.body.dataset.drawn = "all";
}

document.querySelectorAll(".paged").forEach(paginate);
drawAll();
