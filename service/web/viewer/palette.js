// Display colours for classes. A model's own colours can match the background or each other.

const BACKGROUNDS = { light: [238, 241, 245], dark: [43, 49, 59] }; // --viewport in style.css
const MIN_CONTRAST = 3; // the WCAG ratio for graphical objects
const MIN_DISTANCE = 0.08; // in Oklab, where 0.02 is a just noticeable difference
const MIN_CHANNEL_SPREAD = 60; // excludes greys, which resemble the lighting's outlines
const LEVELS = [0, 32, 64, 96, 128, 160, 192, 224, 255];
const GRID = LEVELS.flatMap((r) => LEVELS.flatMap((g) => LEVELS.map((b) => [r, g, b])));

/** Returns, for each of `colours`, the nearest colour that is visible and distinct in `theme`. */
export function adaptColours(colours, theme) {
  const isVisible = (colour) => computeContrast(colour, BACKGROUNDS[theme]) >= MIN_CONTRAST;
  const isSaturated = (colour) => Math.max(...colour) - Math.min(...colour) >= MIN_CHANNEL_SPREAD;
  const candidates = [...colours, ...GRID.filter(isSaturated)]
    .filter(isVisible)
    .map((rgb) => ({ rgb, lab: convertToOklab(rgb), separation: MIN_DISTANCE }));
  return colours.map((colour) => {
    const lab = convertToOklab(colour);
    // With very many classes, no candidate is distinct enough, so separation ranks first.
    const computeCost = (item) => measureDistance(item.lab, lab) - 1000 * item.separation;
    const best = candidates.reduce((a, b) => (computeCost(b) < computeCost(a) ? b : a));
    for (const item of candidates) {
      item.separation = Math.min(item.separation, measureDistance(item.lab, best.lab));
    }
    return best.rgb;
  });
}

const measureDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]);

function decodeSrgb(byte) {
  const value = byte / 255;
  return value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
}

function computeContrast(...pair) {
  const luminances = pair.map((colour) => {
    const [r, g, b] = colour.map(decodeSrgb);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  });
  return Math.max(...luminances) / Math.min(...luminances);
}

function convertToOklab(colour) {
  const [r, g, b] = colour.map(decodeSrgb);
  const l = Math.cbrt(0.41222 * r + 0.53633 * g + 0.05145 * b);
  const m = Math.cbrt(0.2119 * r + 0.6807 * g + 0.1074 * b);
  const s = Math.cbrt(0.0883 * r + 0.28172 * g + 0.62998 * b);
  return [
    0.21045 * l + 0.79362 * m - 0.00407 * s,
    1.978 * l - 2.42859 * m + 0.45059 * s,
    0.0259 * l + 0.78277 * m - 0.80868 * s,
  ];
}
