//! Functions on bits. `shaders/wgsl/parts/integer.wgsl` has the same for the GPU.

use crate::base::Lane;

/// The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011), for the counter
/// `(counter, 0)`.
#[inline(always)]
pub(super) fn threefry(counter: u32, key0: u32, key1: u32) -> u32 {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let keys = [key0, key1, key0 ^ key1 ^ 0x1bd1_1bda];
    let (mut x, mut y) = (counter.wrapping_add(key0), key1);
    for group in 0..5 {
        for rotation in ROTATIONS[group % 2] {
            x = x.wrapping_add(y);
            y = y.rotate_left(rotation) ^ x;
        }
        x = x.wrapping_add(keys[(group + 1) % 3]);
        y = y.wrapping_add(keys[(group + 2) % 3]).wrapping_add(group as u32 + 1);
    }
    x
}

/// It wraps around. A negative exponent gives zero, but for a base of 1 or -1.
pub(super) fn long_pow(base: i64, exponent: i64) -> i64 {
    let mut power = i64::from(exponent >= 0 || base.unsigned_abs() == 1);
    let (mut square, mut rest) = (base, exponent.unsigned_abs());
    while rest > 0 {
        power = power.wrapping_mul(if rest % 2 == 1 { square } else { 1 });
        (square, rest) = (square.wrapping_mul(square), rest / 2);
    }
    power
}

/// A number that orders as the element does. NaN is highest, and both zeros are equal.
#[inline(always)]
pub(crate) fn sort_key(lane: Lane, bits: u32) -> u32 {
    const SIGN: u32 = 1 << 31;
    match (lane, bits & !SIGN) {
        (Lane::U32, _) => bits,
        (Lane::I32, _) => bits ^ SIGN,
        (Lane::I64 | Lane::F64 | Lane::C64, _) => unreachable!("it is sorted a word at a time"),
        (Lane::F32, 0x7f80_0001..) => u32::MAX,
        (Lane::F32, size) if bits < SIGN => SIGN + size,
        (Lane::F32, size) => SIGN - size,
    }
}

/// The same in 64 bits.
pub(super) fn double_sort_key(value: f64) -> u64 {
    const SIGN: u64 = 1 << 63;
    match value.abs().to_bits() {
        _ if value.is_nan() => u64::MAX,
        size if value < 0.0 => SIGN - size,
        size => SIGN + size,
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn threefry_gives_the_published_answer_for_zeros() {
        assert_eq!(super::threefry(0, 0, 0), 0x6b20_0159);
    }
}
