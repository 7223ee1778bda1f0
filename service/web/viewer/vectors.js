// Vector arithmetic on plain arrays.

export const scaleVector = (vector, factor) => vector.map((value) => value * factor);
export const normaliseVector = (vector) => scaleVector(vector, 1 / Math.hypot(...vector));

/** Returns `a + factor * b`. */
export const addScaled = (a, b, factor = 1) => a.map((value, axis) => value + factor * b[axis]);

export const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
export const cross = (a, b) => [
  a[1] * b[2] - a[2] * b[1],
  a[2] * b[0] - a[0] * b[2],
  a[0] * b[1] - a[1] * b[0],
];
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
