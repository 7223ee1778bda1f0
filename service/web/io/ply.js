// A reader for the vertices of a binary little-endian PLY file, which is what the server writes.

const SCALAR_TYPES = {
  char: "Int8", uchar: "Uint8", short: "Int16", ushort: "Uint16",
  int: "Int32", uint: "Uint32", float: "Float32", double: "Float64",
};
const HEADER_END = "\nend_header\n";
const MAX_HEADER_BYTES = 2 ** 19;

/** Resolves to `{rowCount, getColumn}`. `getColumn(name)` returns a `(row) => value` accessor. */
export async function readPly(blob) {
  const header = await blob.slice(0, MAX_HEADER_BYTES).text();
  const headerLength = header.indexOf(HEADER_END);
  const view = new DataView(await blob.slice(headerLength + HEADER_END.length).arrayBuffer());
  const columns = new Map();
  let rowCount = 0;
  let stride = 0;
  for (const line of header.slice(0, headerLength).split("\n")) {
    const [keyword, ...fields] = line.split(" ");
    if (keyword === "element") {
      if (fields[0] !== "vertex") break; // A mesh's faces follow its vertices.
      rowCount = Number(fields[1]);
    } else if (keyword === "property") {
      const type = SCALAR_TYPES[fields[0]];
      columns.set(fields[1], { type, offset: stride });
      stride += globalThis[`${type}Array`].BYTES_PER_ELEMENT;
    }
  }
  if (headerLength < 0 || rowCount * stride > view.byteLength) {
    throw new Error("the PLY file in the response is truncated or malformed");
  }
  function getColumn(name) {
    const { type, offset } = columns.get(name);
    const readScalar = view[`get${type}`].bind(view);
    return (row) => readScalar(row * stride + offset, true);
  }
  return { rowCount, getColumn };
}
