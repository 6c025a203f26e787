// One panel: its axes, lines and marks on a canvas, and the pointer over it.

/** Strings among the children become text nodes, which is how users' text stays text. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

const RUN_COLOURS = 8;
const colourName = (run) => `--run${run % RUN_COLOURS}`;
const MARGIN = { left: 58, right: 12, top: 12, bottom: 22 };

class Chart {
  /**
   * `view` is the page's state: the steps shown, the controls' values, and what to do on a zoom or a hover.
   * The main chart also marks events. A chart of differences has shares as its values, and shows the tolerance.
   */
  constructor(view, title, lines, { isMain = false, isDifference = false } = {}) {
    Object.assign(this, { view, lines, isMain, isDifference });
    this.canvas = element("canvas");
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", `Chart: ${title}`);
    this.cursor = element("div", "cursor");
    this.selection = element("div", "selection");
    this.cursor.hidden = this.selection.hidden = true;
    this.readout = element("div", "readout");
    this.plot = element("div", "plot", this.canvas, this.selection, this.cursor);
    const kind = isMain ? "wide main" : isDifference ? "wide" : "";
    const head = element("div", "head", element("h3", "", title), this.readout);
    this.node = element("section", `card panel ${kind}`, head, this.plot);
    this.listen();
  }

  get shownLines() {
    return this.lines.filter((line) => line.steps.length && !this.view.hiddenRuns.has(line.run));
  }

  format(value) {
    return this.isDifference ? (value > 0 && value < Infinity ? "+" : "") + formatPercent(value) : formatNumber(value);
  }

  x(step) {
    return this.left + ((step - this.view.from) / (this.view.to - this.view.from)) * (this.right - this.left);
  }

  stepAt(x) {
    return this.view.from + ((x - this.left) / (this.right - this.left)) * (this.view.to - this.view.from);
  }

  /** A value beyond the axis lies on its edge. */
  y(value) {
    const [low, high] = this.bounds, scale = this.isLog ? Math.log : Number;
    const share = (scale(Math.min(Math.max(value, low), high)) - scale(low)) / (scale(high) - scale(low));
    return this.bottom - share * (this.bottom - MARGIN.top);
  }

  chooseBounds() {
    const { from, to, fitsSpikes, tolerance } = this.view;
    const lines = this.shownLines;
    const isLog = this.view.isLog && !this.isDifference && lines.every((line) => isMostlyPositive(line, from, to));
    const ends = lines.flatMap((line) => valueRange(line, from, to, { isLog, fitsSpikes }) ?? []);
    this.isLog = isLog && ends.length > 0;
    this.isEmpty = !ends.length;
    if (this.isDifference) ends.push(-1.3 * tolerance, 1.3 * tolerance);
    const [low, high] = ends.length ? [Math.min(...ends), Math.max(...ends)] : [0, 1];
    if (this.isLog) {
      const pad = high > low ? Math.exp(0.05 * (Math.log(high) - Math.log(low))) : 1.1;
      this.bounds = [low / pad, high * pad];
    } else {
      const pad = 0.05 * (high - low || Math.abs(high) || 1);
      this.bounds = [low - pad, high === 0 && low === 0 ? 1 : high + pad];
    }
  }

  draw() {
    const { clientWidth: width, clientHeight: height } = this.plot, ratio = devicePixelRatio;
    if (!width) return;
    [this.canvas.width, this.canvas.height] = [Math.round(width * ratio), Math.round(height * ratio)];
    const pen = (this.pen = this.canvas.getContext("2d")), style = getComputedStyle(this.plot);
    this.colour = (name) => style.getPropertyValue(name);
    pen.scale(ratio, ratio);
    pen.font = `11px ${style.fontFamily}`;
    pen.lineJoin = "round";
    [this.right, this.bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    this.chooseBounds();
    this.drawAxes();
    pen.beginPath();
    pen.rect(this.left - 3, 0, this.right - this.left + 6, this.bottom + 8);
    pen.clip();
    if (this.isDifference) this.drawTolerance();
    const { from, to, window } = this.view;
    const drawn = this.shownLines.map((line) => ({
      run: line.run,
      points: pointsToDraw(line, from, to, this.right - this.left, window, this.bounds),
    }));
    // Every run's range lies under every run's line.
    for (const layer of [this.drawRange, this.drawLine, this.drawMarks]) {
      for (const { run, points } of drawn) {
        pen.save();
        pen.fillStyle = pen.strokeStyle = this.colour(colourName(run));
        layer.call(this, points, run);
        pen.restore();
      }
    }
    if (this.isMain || this.isDifference) this.drawPartings();
    if (this.isMain) this.drawEvents();
    this.showCursor(null);
  }

  drawAxes() {
    const { pen, view } = this, count = Math.floor(this.bottom / 32);
    const ticks = this.isEmpty ? [] : (this.isLog ? logTicks : linearTicks)(...this.bounds, count);
    const isTiny = !this.isDifference && ticks.some((tick) => tick !== 0 && Math.abs(tick) < 1e-3);
    const labels = ticks.map((tick) => {
      if (this.isDifference) return formatPercent(tick, 6);
      return isTiny && tick !== 0 ? tick.toExponential() : formatNumber(tick, 9);
    });
    this.left = Math.ceil(Math.max(MARGIN.left, ...labels.map((label) => pen.measureText(label).width + 10)));
    pen.textAlign = "right";
    pen.textBaseline = "middle";
    ticks.forEach((tick, i) => {
      pen.fillStyle = this.colour("--rule");
      pen.fillRect(this.left, Math.round(this.y(tick)), this.right - this.left, 1);
      pen.fillStyle = this.colour("--muted");
      pen.fillText(labels[i], this.left - 7, this.y(tick));
    });
    pen.textAlign = "center";
    const room = pen.measureText(formatNumber(view.to)).width + 26;
    for (const step of linearTicks(view.from, view.to, Math.min((this.right - this.left) / room, 10), 1)) {
      const label = formatNumber(step), half = pen.measureText(label).width / 2;
      pen.fillStyle = this.colour("--rule");
      pen.fillRect(Math.round(this.x(step)), this.bottom, 1, 5);
      pen.fillStyle = this.colour("--muted");
      pen.fillText(label, Math.min(this.x(step), this.right + MARGIN.right - half), this.bottom + 13);
    }
    if (this.isEmpty) pen.fillText("No finite value at these steps", (this.left + this.right) / 2, this.bottom / 2);
    pen.fillStyle = this.colour("--rule");
    pen.fillRect(this.left, this.bottom, this.right - this.left, 1);
  }

  drawTolerance() {
    const { pen } = this, top = this.y(this.view.tolerance), bottom = this.y(-this.view.tolerance);
    pen.fillStyle = this.colour("--good");
    pen.globalAlpha = 0.14;
    pen.fillRect(this.left, top, this.right - this.left, Math.max(bottom - top, 1));
    pen.globalAlpha = 1;
  }

  /** The values as they were logged, in a pale colour. */
  drawRange(points) {
    const { pen } = this;
    pen.globalAlpha = 0.15;
    pen.beginPath();
    for (const { step, low, high } of points.filter((point) => point.low <= point.high)) {
      pen.lineTo(this.x(step), this.y(low));
      pen.lineTo(this.x(step), this.y(high));
    }
    pen.stroke();
  }

  /** The first run is wider, so that it still shows where another coincides with it. */
  widthOf(run) {
    return run === 0 && this.shownLines.length > 1 ? 3.2 : 1.4;
  }

  drawLine(points, run) {
    const { pen } = this, isSparse = points.length < (this.right - this.left) / 12;
    pen.lineWidth = this.widthOf(run);
    if (run >= RUN_COLOURS) pen.setLineDash([5, 3]);
    const dots = new Path2D();
    pen.beginPath();
    points.forEach(({ step, mean }, i) => {
      if (Number.isNaN(mean)) return;
      const x = this.x(step), y = this.y(mean), isStart = Number.isNaN(points[i - 1]?.mean ?? NaN);
      if (isStart) pen.moveTo(x, y);
      else pen.lineTo(x, y);
      if (isSparse || (isStart && Number.isNaN(points[i + 1]?.mean ?? NaN))) {
        dots.moveTo(x, y);
        dots.arc(x, y, pen.lineWidth / 2 + 1.6, 0, 2 * Math.PI);
      }
    });
    pen.stroke();
    pen.fill(dots);
  }

  /** Spikes in full colour, with a triangle if they leave the axis; and a cross for what is not finite. */
  drawMarks(points, run) {
    const { pen } = this, heightOf = (point) => this.y(point.mean) - this.y(point.high);
    const heights = Float64Array.from(points.filter((point) => point.low <= point.high), heightOf).sort();
    const usual = heights[Math.floor(heights.length * 0.9)], width = this.widthOf(run);
    const triangle = (x, tip, base) => pen.fill(new Path2D(`M${x} ${tip}L${x - 4} ${base}H${x + 4}Z`));
    for (const point of points) {
      const x = this.x(point.step);
      const height = heightOf(point);
      if (height > Math.max(3 * usual, 8)) pen.fillRect(x - width / 2, this.y(point.high), width, height);
      if (point.high > this.bounds[1]) triangle(x, MARGIN.top - 7, MARGIN.top);
      if (point.low < this.bounds[0]) triangle(x, this.bottom + 7, this.bottom);
      if (point.hasNonFinite) {
        pen.lineWidth = 1.6;
        pen.stroke(new Path2D(`M${x - 3.5} ${MARGIN.top - 9}l7 7m0 -7l-7 7`));
      }
    }
  }

  drawPartings() {
    const { pen } = this;
    pen.save();
    pen.setLineDash([4, 4]);
    this.view.partings.filter(({ run }) => !this.view.hiddenRuns.has(run)).forEach(({ run, step }, row) => {
      if (step < this.view.from || step > this.view.to) return;
      const x = Math.round(this.x(step)) + 0.5, isLate = x > this.right - 110;
      pen.strokeStyle = pen.fillStyle = this.colour(this.view.partings.length > 1 ? colourName(run) : "--bad");
      pen.stroke(new Path2D(`M${x} ${MARGIN.top}V${this.bottom}`));
      pen.textAlign = isLate ? "right" : "left";
      if (this.isMain) pen.fillText(`parts at ${step}`, x + (isLate ? -6 : 6), MARGIN.top + 8 + 14 * row);
    });
    pen.restore();
  }

  drawEvents() {
    const taken = new Set();
    for (const { run, step } of this.view.shownEvents()) {
      const x = Math.round(this.x(step)), place = `${run} ${x}`;
      if (taken.has(place)) continue;
      taken.add(place);
      this.pen.fillStyle = this.colour(colourName(run));
      this.pen.fill(new Path2D(`M${x} ${this.bottom - 4}l4 4l-4 4l-4 -4Z`));
    }
  }

  /** The logged point of each line that is nearest to a step, unless the line ends well before it or starts after it. */
  pointsAt(step) {
    const slack = (this.view.to - this.view.from) / 100;
    return this.shownLines.flatMap(({ run, steps, values }) => {
      const i = nearestIndex(steps, step), isWithin = step >= steps[0] - slack && step <= steps[steps.length - 1] + slack;
      return isWithin ? [{ run, step: steps[i], text: this.format(values[i]) }] : [];
    });
  }

  /** With no step, the read-out gives the last values in view. */
  showCursor(step) {
    if (!this.bounds) return;
    this.cursor.hidden = step === null;
    if (step !== null) this.cursor.style.left = `${this.x(step)}px`;
    this.readout.textContent = "";
    const lastInView = ({ run, steps, values }) => {
      const [start, end] = indicesWithin(steps, this.view.from, this.view.to);
      return start < end ? [{ run, text: this.format(values[end - 1]) }] : [];
    };
    for (const { run, text } of step === null ? this.shownLines.flatMap(lastInView) : this.pointsAt(step)) {
      const value = this.readout.appendChild(element("span", "", text));
      value.style.color = `var(${colourName(run)})`;
    }
  }

  /** The logged step under the pointer. Among those within a few pixels the nearest point wins, so a spike is easy to hit. */
  stepNear(x, y) {
    const { from, to } = this.view;
    let best = Math.round(this.stepAt(x)), least = Infinity;
    for (const { steps, values } of this.shownLines) {
      const nearest = nearestIndex(steps, this.stepAt(x));
      const [start, end] = indicesWithin(steps, this.stepAt(x - 4), this.stepAt(x + 4));
      for (let i = Math.min(start, nearest); i < Math.max(end, nearest + 1); i++) {
        const across = Math.abs(this.x(steps[i]) - x), up = (Number.isFinite(values[i]) ? this.y(values[i]) : 0) - y;
        const distance = across > 4 ? 1e4 + across : Math.hypot(across, up);
        if (distance < least && steps[i] >= from && steps[i] <= to) [best, least] = [steps[i], distance];
      }
    }
    return best;
  }

  listen() {
    const { plot, view, selection } = this;
    const xOf = (event) => Math.min(Math.max(event.clientX - plot.getBoundingClientRect().left, this.left), this.right);
    const hover = (event) => {
      view.hover(this, this.stepNear(xOf(event), event.clientY - plot.getBoundingClientRect().top), event);
    };
    let anchor = null;
    const endDrag = () => {
      anchor = null;
      selection.hidden = true;
    };
    plot.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      anchor = xOf(event);
      plot.setPointerCapture(event.pointerId);
      hover(event);
    });
    plot.addEventListener("pointermove", (event) => {
      hover(event);
      if (anchor === null) return;
      selection.hidden = false;
      selection.style.left = `${Math.min(anchor, xOf(event))}px`;
      selection.style.width = `${Math.abs(anchor - xOf(event))}px`;
    });
    plot.addEventListener("pointerup", (event) => {
      if (anchor !== null && Math.abs(anchor - xOf(event)) > 5) view.zoom(this.stepAt(anchor), this.stepAt(xOf(event)));
      endDrag();
    });
    plot.addEventListener("pointercancel", endDrag);
    // A finger leaves as soon as it is lifted, and its read-out should stay.
    plot.addEventListener("pointerleave", (event) => event.pointerType === "touch" || view.hover(null));
    plot.addEventListener("dblclick", () => view.zoom(-Infinity, Infinity));
    const zoomByWheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      const centre = this.stepAt(xOf(event)), factor = event.deltaY < 0 ? 0.8 : 1.25;
      view.zoom(centre + (view.from - centre) * factor, centre + (view.to - centre) * factor);
    };
    plot.addEventListener("wheel", zoomByWheel, { passive: false });
  }
}
