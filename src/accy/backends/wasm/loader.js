// Loads a program that `accy export` wrote. It works in browsers, Node.js and Deno.
//
//     const program = await load();
//     const { result } = program({ x: { data: new Float32Array([1, 2, 3]), shape: [3] } });

const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  float16: Uint16Array, bfloat16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const OPERATIONS = {
  "+": (a, b) => a + b, "*": (a, b) => a * b, min: (a, b) => Math.min(a, b), max: (a, b) => Math.max(a, b),
  "//": (a, b) => b && Math.floor(a / b), "%": (a, b) => b && a - b * Math.floor(a / b),
};
const PAGE = 65536;

async function read(url) {
  if (url.protocol === "file:") return (await import("node:fs/promises")).readFile(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${url}: ${response.status}`);
  return response.arrayBuffer();
}

/** The elements of an input, as its typed array. */
function elements({ name, dtype }, data) {
  const Kind = ARRAYS[dtype];
  if (data instanceof Kind) return data;
  if (dtype.endsWith("float16")) throw new TypeError(`${name} needs a Uint16Array with the bits of ${dtype}`);
  if (!Array.from(data).every((x) => ["number", "bigint", "boolean"].includes(typeof x))) {
    throw new TypeError(`${name} must be a flat array of numbers; give the lengths of its axes as {data, shape}`);
  }
  const converted = Kind.from(data, dtype.endsWith("int64") ? BigInt : Number);
  if (!dtype.startsWith("float") && converted.some((x, i) => x != data[i] || (dtype === "bool" && x > 1))) {
    throw new RangeError(`${name} has a value that ${dtype} cannot hold`);
  }
  return converted;
}

/** Gives the program as a function. `bytes` is the .wasm file, if it is not beside this one. */
export default async function load(bytes) {
  const module = await WebAssembly.compile(bytes ?? (await read(new URL(MODULE_FILE, import.meta.url))));
  const section = (name) => new Uint8Array(WebAssembly.Module.customSections(module, name)[0]);
  const layout = JSON.parse(new TextDecoder().decode(section("accy.layout")));
  const constants = section("accy.constants");
  const memory = new WebAssembly.Memory({ initial: Math.ceil((layout.stack + constants.length) / PAGE) });
  new Uint8Array(memory.buffer).set(constants, layout.stack);
  const { exports } = await WebAssembly.instantiate(module, {
    env: {
      __linear_memory: memory,
      __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, layout.stack),
      __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: 0 }),
    },
  });

  /** Each input is a number, a flat array of one axis, or {data, shape}. Each output is {data, shape}. */
  function program(given = {}) {
    const lengths = new Map();
    const value = (e) =>
      Array.isArray(e) ? e.slice(1).map(value).reduce(OPERATIONS[e[0]]) : typeof e === "string" ? lengths.get(e) : e;
    const count = (shape) => shape.reduce(OPERATIONS["*"], 1);

    const inputs = layout.inputs.map((input) => {
      const x = given[input.name];
      if (x == null) throw new TypeError(`the input ${input.name} is missing`);
      const { data, shape } = typeof x !== "object" ? { data: [x], shape: [] } : x.shape ? x : { data: x, shape: [x.length] };
      if (data?.length == null) throw new TypeError(`${input.name} must be a number, a flat array or {data, shape}`);
      if (!shape.every((n) => Number.isSafeInteger(n) && n >= 0) || data.length !== count(shape)) {
        throw new RangeError(`${input.name} has ${data.length} elements, but the shape [${shape}]`);
      }
      input.shape.forEach((e, axis) => typeof e === "string" && !lengths.has(e) && lengths.set(e, shape[axis]));
      return { ...input, data: elements(input, data), found: shape };
    });
    for (const { name, shape, found } of inputs) {
      if (shape.length !== found.length || shape.some((e, axis) => value(e) !== found[axis])) {
        throw new RangeError(`${name} must have the shape [${shape.map((e) => value(e) ?? e)}], not [${found}]`);
      }
    }
    for (const [e, strict, outcome] of layout.guards) {
      if ((strict ? value(e) === 0 : value(e) >= 0) !== outcome) {
        throw new RangeError(`the program cannot run with the lengths ${JSON.stringify([...lengths])}`);
      }
    }

    memory.grow(Math.max(0, Math.ceil((value(layout.end) - memory.buffer.byteLength) / PAGE)));
    const view = ({ dtype, shape, at }) => new ARRAYS[dtype](memory.buffer, value(at), count(shape.map(value)));
    for (const input of inputs) view(input).set(input.data);
    const status = Number(exports.run(...layout.symbols.map((name) => BigInt(value(name)))));
    if (status) throw new RangeError(layout.errors[status - 1]);
    return Object.fromEntries(layout.outputs.map((y) => [y.name, { data: view(y).slice(), shape: y.shape.map(value) }]));
  }

  return Object.assign(program, { inputs: layout.inputs, outputs: layout.outputs });
}
