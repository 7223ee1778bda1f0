// The viewer's interleaved vertex format.

// A vertex is five floats: xyz relative to the centre, a palette index and a value in [0, 1].
export const STRIDE = 5;
export const CATEGORY_OFFSET = 3;
export const VALUE_OFFSET = 4;

const MAX_SAMPLE_SIZE = 20_000;
const GOLDEN_RATIO_CONJUGATE = 0.618034;

/** Estimates quantiles of the finite values of `getValue(row)` from a low-discrepancy sample. */
export function estimateQuantiles(rowCount, getValue, fractions) {
  const sampleSize = Math.min(rowCount, MAX_SAMPLE_SIZE);
  const selectRow = (index) =>
    sampleSize < rowCount ? Math.floor(((index * GOLDEN_RATIO_CONJUGATE) % 1) * rowCount) : index;
  const sample = Float64Array.from({ length: sampleSize }, (_, index) =>
    getValue(selectRow(index)),
  );
  const sorted = sample.filter(Number.isFinite).sort();
  return fractions.map((fraction) => sorted[Math.round(fraction * (sorted.length - 1))] ?? 0);
}

/**
 * Packs rows into vertices, omitting those whose category is negative. Each accessor maps a row
 * index to a number. The vertices are shuffled, so every prefix is a uniform sample of the cloud.
 */
export function packPoints(rowCount, coordinateAccessors, getCategory, getValue) {
  const rows = new Uint32Array(rowCount);
  let count = 0;
  for (let row = 0; row < rowCount; row++) {
    if (getCategory(row) < 0) continue;
    const swapIndex = Math.floor(Math.random() * (count + 1));
    rows[count++] = rows[swapIndex];
    rows[swapIndex] = row;
  }
  // Sampling the rows in input order makes the initial view deterministic.
  const validRows = rows.slice(0, count).sort();
  const estimateValidQuantiles = (getQuantity, fractions) =>
    estimateQuantiles(count, (index) => getQuantity(validRows[index]), fractions);
  // Georeferenced coordinates lose precision in float32 unless the centre is subtracted first.
  const centre = coordinateAccessors.map(
    (getCoordinate) => estimateValidQuantiles(getCoordinate, [0.5])[0],
  );
  const [getX, getY, getZ] = coordinateAccessors;
  const data = new Float32Array(count * STRIDE);
  for (let index = 0, offset = 0; index < count; index++) {
    const row = rows[index];
    data[offset++] = getX(row) - centre[0];
    data[offset++] = getY(row) - centre[1];
    data[offset++] = getZ(row) - centre[2];
    data[offset++] = getCategory(row);
    data[offset++] = getValue(row);
  }
  const getDistance = (row) =>
    Math.hypot(getX(row) - centre[0], getY(row) - centre[1], getZ(row) - centre[2]);
  const [bulkRadius, maxRadius] = estimateValidQuantiles(getDistance, [0.9, 1]);
  // A map is shown completely. A sweep has sparse, distant points, so only its bulk is framed.
  const radius = (maxRadius <= 2 * bulkRadius ? 1.03 * maxRadius : 0.85 * bulkRadius) || 1;
  return { count, data, rows, centre, radius };
}
