// A reader for NumPy's .npz format, which is a ZIP archive of .npy arrays.

import { unzipSync } from "../vendor/fflate/browser.js";

const ARRAY_TYPES = {
  b1: Uint8Array, u1: Uint8Array, i1: Int8Array, f4: Float32Array, f8: Float64Array,
};
const NPY_PREFIX_BYTES = 10; // the magic string, the version and the 16-bit header length

/** Resolves to the arrays listed in `names`, each as `{shape, data}`. */
export async function readNpz(blob, names) {
  const filenames = names.map((name) => `${name}.npy`);
  const archive = new Uint8Array(await blob.arrayBuffer());
  const members = unzipSync(archive, { filter: ({ name }) => filenames.includes(name) });
  return Object.fromEntries(names.map((name) => [name, parseNpy(members[`${name}.npy`])]));
}

function parseNpy(bytes) {
  const headerLength = bytes[8] | (bytes[9] << 8);
  const dataOffset = NPY_PREFIX_BYTES + headerLength;
  const header = new TextDecoder().decode(bytes.subarray(NPY_PREFIX_BYTES, dataOffset));
  const ArrayType = ARRAY_TYPES[header.match(/'descr': '[<|](\w+)', 'fortran_order': False/)?.[1]];
  if (!ArrayType) throw new Error(`unsupported dtype or order in .npy header ${header.trim()}`);
  const shape = header.match(/\((.*)\)/)[1].match(/\d+/g).map(Number);
  const length = shape.reduce((product, size) => product * size);
  return { shape, data: new ArrayType(bytes.buffer, bytes.byteOffset + dataOffset, length) };
}
