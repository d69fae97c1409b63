// Writes the few protobuf fields that a small ONNX graph needs.

function varint(value: number): number[] {
  return value < 128 ? [value] : [128 + (value % 128), ...varint(value >> 7)];
}

function field(number: number, value: number | string | number[]): number[] {
  if (typeof value === "number") return [number * 8, ...varint(value)];
  const bytes = typeof value === "string" ? [...new TextEncoder().encode(value)] : value;
  return [number * 8 + 2, ...varint(bytes.length), ...bytes];
}

function floats(name: string, shape?: number[]): number[] {
  const sizes = shape
    ? field(
        2,
        shape.flatMap((size) => field(1, field(1, size))),
      )
    : [];
  return [...field(1, name), ...field(2, field(1, [...field(1, 1), ...sizes]))];
}

/** A node is its op, its inputs and its output. The graph's output is named `out`. */
export function onnxModel(inputs: Record<string, number[]>, nodes: string[][]): Uint8Array {
  const graph = [
    ...nodes.flatMap(([op = "", ...names]) =>
      field(1, [...names.flatMap((name, at) => field(at < names.length - 1 ? 1 : 2, name)), ...field(4, op)]),
    ),
    ...field(2, "benchmark"),
    ...Object.entries(inputs).flatMap(([name, shape]) => field(11, floats(name, shape))),
    ...field(12, floats("out")),
  ];
  return new Uint8Array([...field(1, 8), ...field(7, graph), ...field(8, field(2, 17))]);
}
