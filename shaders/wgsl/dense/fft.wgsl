// The Fourier transform of a signal of up to SPAN elements, in Stockham's passes. A workgroup owns one signal,
// and a thread some results of each pass. `roots` has the powers of the root of unity, which decides the direction.

// The input of a pass, and its output.
var<workgroup> halves: array<vec2<f32>, 2u * SPAN>;

fn radix_of(rest: u32) -> u32 {
    var radix = select(2u, 4u, rest % 4u == 0u);
    while rest % radix != 0u {
        radix++;
    }
    return radix;
}

fn item(thread: u32) {
    let count = signal_len();
    for (var at = thread; at < count; at += THREADS) {
        halves[at] = signal(at);
    }
    var input = 0u;
    // Each pass joins `radix` transforms of length `done` into one.
    for (var done = 1u; done < count; done *= radix_of(count / done)) {
        workgroupBarrier();
        let radix = radix_of(count / done);
        let joined = done * radix;
        for (var at = thread; at < count; at += THREADS) {
            let first = input + at / joined * done + at % done;
            let stride = at % joined * (count / joined);
            var sum = halves[first];
            for (var part = 1u; part < radix; part++) {
                let value = halves[first + part * (count / radix)];
                let root = roots(part * stride % count);
                sum += root.x * value + root.y * vec2(-value.y, value.x);
            }
            halves[SPAN - input + at] = sum;
        }
        input = SPAN - input;
    }
    for (var at = thread; at < count; at += THREADS) {
        store(at, halves[input + at] * scale(0u));
    }
}
