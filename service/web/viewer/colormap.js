// The colormap for confidence and depth. In each theme, it contrasts with the background and its
// lightness is monotonic, so it also works in greyscale.

import { subscribe } from "../store.js";

const COLOUR_STOPS = {
  light: [[48, 24, 110], [36, 70, 160], [14, 112, 124], [60, 132, 48], [168, 128, 0]],
  dark: [[128, 112, 238], [70, 150, 230], [40, 185, 180], [130, 210, 100], [250, 220, 70]],
};

function interpolateStops(stops) {
  return Uint8Array.from({ length: 1024 }, (_, index) => {
    const channel = index & 3;
    if (channel === 3) return 255;
    const position = ((index >> 2) / 256) * (stops.length - 1);
    const [low, high] = stops.slice(Math.floor(position)).map((stop) => stop[channel]);
    return low + (high - low) * (position % 1);
  });
}

/** 256 colours for each theme, as RGBA bytes. */
export const COLORMAPS = {
  light: interpolateStops(COLOUR_STOPS.light),
  dark: interpolateStops(COLOUR_STOPS.dark),
};

/** Maps a depth to a colormap position. Near is yellow, as in the server's preview.png. */
export function normaliseDepth(depth, [minDepth, maxDepth]) {
  return Math.min(Math.max((maxDepth - depth) / (maxDepth - minDepth), 0), 1);
}

subscribe(["theme"], ({ theme }) => {
  const cssColours = COLOUR_STOPS[theme].map((stop) => `rgb(${stop.join(" ")})`);
  document.documentElement.style.setProperty("--colormap", String(cssColours));
});
