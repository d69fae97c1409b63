/** As in tests/python/noise.py. */
export function noise(name, shape) {
  let state = new TextEncoder()
    .encode(name)
    .reduce((hash, byte) => BigInt.asUintN(32, hash * 31n + BigInt(byte)), 0n);
  const mix = (bits, [shift, factor]) => BigInt.asUintN(64, (bits ^ (bits >> shift)) * factor);
  function next() {
    state = BigInt.asUintN(64, state + 0x9e3779b97f4a7c15n);
    return (
      Number(
        [
          [30n, 0xbf58476d1ce4e5b9n],
          [27n, 0x94d049bb133111ebn],
          [31n, 1n],
        ].reduce(mix, state) % 256n,
      ) /
        128 -
      1
    );
  }
  return Float32Array.from({ length: shape.reduce((a, b) => a * b) }, next);
}
