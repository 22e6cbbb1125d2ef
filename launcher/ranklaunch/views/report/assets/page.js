// Draws the charts and filters the logs. A run's text enters the page only as text nodes.
(() => {
  "use strict";

  const CHART_HEIGHT = 190;
  const LINES_AT_ONCE = 500;
  const data = JSON.parse(document.getElementById("data").textContent);
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const runColour = (run) => colour(`run-${run % 8}`);

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  function shown(value, digits = 5) {
    const size = Math.abs(value);
    const rounded = Number(value.toPrecision(digits));
    return size >= 1e6 || (size && size < 1e-3) ? rounded.toExponential() : String(rounded);
  }

  // Charts

  // uPlot's axes cope only with moderate numbers, and a diverging loss reaches 1e300. So it is given
  // logarithms, or values divided by a power of ten, and the labels undo that.
  function scaleFor(curves, isLog) {
    if (isLog) return { to: (value) => (value > 0 ? Math.log10(value) : null), from: (y) => 10 ** y, ticks: logTicks };
    const sizes = curves.flatMap((curve) => [...curve.low, ...curve.high]).map(Math.abs);
    const largest = sizes.reduce((a, b) => Math.max(a, b), 0) || 1;
    const unit = 10 ** Math.max(-300, Math.floor(Math.log10(largest)));
    return { to: (value) => (value === null ? null : value / unit), from: (y) => y * unit, ticks: roundTicks };
  }

  function padded(min, max) {
    if (min === null) return [0, 1];
    const margin = (max - min) * 0.06 || Math.abs(max) * 0.1 || 1;
    return [min - margin, max + margin];
  }

  // uPlot's own ticks give out when a zoom leaves only values far below the largest.
  function roundTicks(min, max) {
    const least = (max - min) / 5;
    const gap = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(least))).find((g) => g >= least);
    return [0, 1, 2, 3, 4, 5].map((i) => (Math.ceil(min / gap) + i) * gap).filter((tick) => tick <= max);
  }

  function logTicks(min, max) {
    if (max - min < 1) return roundTicks(10 ** min, 10 ** max).map(Math.log10);
    if (max - min > 3) return roundTicks(min, max);
    const decades = [0, 1, 2, 3].map((i) => Math.floor(min) + i);
    return decades.flatMap((y) => [y, y + Math.log10(3)]).filter((tick) => tick >= min && tick <= max);
  }

  function drawMarks(plot, curves) {
    const { ctx, bbox } = plot;
    const pixel = uPlot.pxRatio;
    const place = (step) => plot.valToPos(step, "x", true);
    const isInView = (step) => step >= plot.scales.x.min && step <= plot.scales.x.max;
    ctx.save();
    ctx.lineWidth = pixel;
    ctx.setLineDash([4 * pixel, 4 * pixel]);
    for (const curve of curves) {
      ctx.strokeStyle = data.runs.length > 1 ? runColour(curve.run) : colour("faint");
      ctx.beginPath();
      for (const x of data.runs[curve.run].restarts.filter(isInView).map(place)) {
        ctx.moveTo(x, bbox.top);
        ctx.lineTo(x, bbox.top + bbox.height);
      }
      ctx.stroke();
      ctx.fillStyle = colour("bad");
      ctx.beginPath();
      for (const [step, word] of curve.non_finite.filter(([step]) => isInView(step))) {
        const [edge, inward] = word === "-Infinity" ? [bbox.top + bbox.height, -1] : [bbox.top, 1];
        ctx.moveTo(place(step) - 4 * pixel, edge);
        ctx.lineTo(place(step) + 4 * pixel, edge);
        ctx.lineTo(place(step), edge + 8 * pixel * inward);
      }
      ctx.fill();
    }
    ctx.restore();
  }

  function readout(curve, step) {
    const distance = (index) => Math.abs(curve.steps[index] - step);
    const last = curve.steps.length - 1;
    const at = step === null ? last : curve.steps.reduce((best, _, i) => (distance(i) < distance(best) ? i : best), 0);
    const swatch = element("i");
    swatch.className = "swatch";
    swatch.style.background = runColour(curve.run);
    const mean = curve.mean[at];
    const value = mean === null ? curve.non_finite.findLast(([where]) => where <= curve.steps[at])[1] : shown(mean);
    const line = element("p", swatch, element("b", value), ` at step ${curve.steps[at]}`);
    const range = [curve.low[at], curve.high[at]];
    const nearby = curve.reported > curve.steps.length ? " nearby" : "";
    if (range[0] !== range[1]) line.append(` (${range.map((end) => shown(end, 4)).join(" to ")}${nearby})`);
    if (!curve.non_finite.length) return [line];
    const words = [...new Set(curve.non_finite.map(([, word]) => word))];
    const warning = element("p", `▼ ${words.join(", ")}, first at step ${curve.non_finite[0][0]}`);
    warning.className = "non-finite";
    return [line, warning];
  }

  function drawChart(figure, curves) {
    const box = figure.querySelector(".plot");
    const scale = scaleFor(curves, figure.querySelector("input").checked);
    const axis = { stroke: () => colour("faint"), font: "11px system-ui, sans-serif", ticks: { show: false } };
    const grid = { stroke: () => colour("rule"), width: 1 };
    const edge = { width: 0, pxAlign: 0, points: { show: false } };
    const table = uPlot.join(
      curves.map((curve) => [curve.steps, ...[curve.high, curve.low, curve.mean].map((ys) => ys.map(scale.to))]),
    );
    // A value between two gaps would draw no line.
    const alone = (plot, series, areAllShown) => {
      if (areAllShown) return null;
      const own = [...plot.data[series].entries()].filter(([, y]) => y !== undefined);
      const isGap = (i) => (own[i]?.[1] ?? null) === null;
      return own.filter((_, i) => !isGap(i) && isGap(i - 1) && isGap(i + 1)).map(([index]) => index);
    };
    const mean = (run) => ({
      stroke: () => runColour(run),
      width: 1.5,
      pxAlign: 0,
      points: { size: 4, space: 24, fill: () => runColour(run), filter: alone },
    });
    const tell = (plot) => {
      const step = plot.cursor.left >= 0 ? plot.posToVal(plot.cursor.left, "x") : null;
      figure.querySelector(".readout").replaceChildren(...curves.flatMap((curve) => readout(curve, step)));
    };
    const options = {
      width: box.clientWidth,
      height: CHART_HEIGHT,
      padding: [10, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, sync: { key: "step" } },
      scales: {
        x: { time: false, range: (_, min, max) => (min < max ? [min, max] : [min - 1, max + 1]) },
        y: { range: (_, min, max) => padded(min, max) },
      },
      axes: [
        { ...axis, grid, size: 26, space: 64, incrs: [...Array(16).keys()].flatMap((n) => [1, 2, 5].map((m) => m * 10 ** n)) },
        {
          ...axis,
          grid,
          size: (_, labels) => 14 + 7 * Math.max(4, ...(labels ?? []).map((label) => label.length)),
          incrs: [1e6], // one that always fits, or uPlot draws no axis
          splits: (_, axisIndex, min, max) => scale.ticks(min, max),
          values: (_, ys) => ys.map((y) => shown(scale.from(y), 7)),
        },
      ],
      series: [{}, ...curves.flatMap((curve) => [{ ...edge }, { ...edge }, mean(curve.run)])],
      bands: curves.map((curve, i) => ({ series: [3 * i + 1, 3 * i + 2], fill: () => `${runColour(curve.run)}2e` })),
      hooks: { draw: [(plot) => drawMarks(plot, curves)], setCursor: [tell], ready: [tell] },
    };
    return new uPlot(options, table, box);
  }

  document.querySelectorAll(".chart").forEach((figure, index) => {
    const curves = data.charts[index].flatMap((curve, run) => (curve ? [{ ...curve, run }] : []));
    let plot = drawChart(figure, curves);
    const redraw = () => {
      plot.destroy();
      plot = drawChart(figure, curves);
    };
    figure.querySelector("input").addEventListener("change", redraw);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
    const box = figure.querySelector(".plot");
    new ResizeObserver(() => {
      if (box.clientWidth !== plot.width) plot.setSize({ width: box.clientWidth, height: CHART_HEIGHT });
    }).observe(box);
  });

  // Logs

  function setUpLog(section, { streams, lines }) {
    const field = (name) => section.querySelector(`[name=${name}]`);
    const [search, box, status] = ["[type=search]", ".lines", "[role=status]"].map((s) => section.querySelector(s));
    const names = streams.map(([attempt, rank]) => `${rank < 0 ? "scheduler" : `rank ${rank}`} attempt ${attempt}`);
    const widest = Math.max(...names.map((name) => name.length));

    function row([time, stream, level, , text]) {
      const clock = new Date((time + data.utc_offset) * 1000).toISOString().slice(11, 19);
      const made = element("p", element("span", `${clock} ${names[stream].padEnd(widest)}`), element("span", text));
      made.dataset.level = level;
      return made;
    }

    function show(found, from) {
      const next = from + LINES_AT_ONCE;
      box.append(...found.slice(from, next).map(row));
      if (next >= found.length) return;
      const more = element("button", `Show more (${found.length - next} left)`);
      more.addEventListener("click", () => {
        more.remove();
        show(found, next);
      });
      box.append(more);
    }

    function filter() {
      const source = field("pattern").checked ? search.value : search.value.replace(/[^\w\s]/g, "\\$&");
      let pattern;
      try {
        pattern = new RegExp(source, "i");
      } catch (error) {
        status.textContent = error.message;
        return;
      }
      const [attempt, rank, least] = ["attempt", "rank", "level"].map((name) => field(name).value);
      const chosen = streams.map((s) => [String(s[0]), ""].includes(attempt) && [String(s[1]), ""].includes(rank));
      const hidesNoise = field("noise").checked;
      const found = lines.filter(
        ([, stream, level, isNoise, text]) =>
          chosen[stream] && Math.max(0, level) >= Number(least) && !(isNoise && hidesNoise) && pattern.test(text),
      );
      status.textContent = `${found.length} of ${lines.length} lines`;
      box.replaceChildren();
      show(found, 0);
    }

    section.querySelector(".filters").addEventListener("input", filter);
    filter();
  }

  document.querySelectorAll(".log").forEach((section, run) => setUpLog(section, data.runs[run]));

  // Choosing one of several runs

  const tabs = document.querySelectorAll("nav button");
  tabs.forEach((tab, chosen) =>
    tab.addEventListener("click", () => {
      tabs.forEach((other, run) => other.setAttribute("aria-pressed", run === chosen));
      document.querySelectorAll("article").forEach((article, run) => (article.hidden = run !== chosen));
    }),
  );
})();
