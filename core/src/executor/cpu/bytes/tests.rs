use super::{Lines, Product, Rounded, instructions::multipliers};
use crate::{BlockFormat, RngState, base::quantised::RUN};

/// Blocks whose bytes are drawn by `byte`, with no scale that is infinite or NaN.
fn blocks(format: BlockFormat, count: usize, mut byte: impl FnMut() -> u8) -> Vec<u8> {
    let scales: &[usize] = match format {
        BlockFormat::Q6K => &[209],
        BlockFormat::Q2K => &[81, 83],
        BlockFormat::Q3K => &[109],
        BlockFormat::Q4_1 | BlockFormat::Q5_1 | BlockFormat::Q4K | BlockFormat::Q5K => &[1, 3],
        BlockFormat::Mxfp4 => &[0],
        _ => &[1],
    };
    let is_exponent = |at: usize| scales.contains(&(at % format.block_bytes()));
    let all = 0..count * format.block_bytes();
    all.map(|at| if is_exponent(at) { byte() & 0x87 | 0x30 } else { byte() }).collect()
}

fn values(run: &Rounded) -> [f64; RUN] {
    bytemuck::cast::<_, [i8; RUN]>(run.codes).map(|it| f64::from(it) * f64::from(run.scale))
}

fn check(format: BlockFormat, [rows, lines]: [usize; 2], bytes: &[u8], left: &[Rounded]) {
    let (runs, in_block) = (left.len() / rows, format.block_len() / RUN);
    let right = Lines { format, bytes, pitch: bytes.len() / lines, count: lines, runs };
    for (number, multiply) in multipliers().into_iter().enumerate() {
        let mut results = vec![f32::NAN; rows * lines];
        multiply(Product { left, right, results: &mut results, scratch: &mut Vec::new() });
        for (at, got) in results.into_iter().enumerate() {
            let (mut wanted, mut size) = (0.0, 0.0);
            for run in 0..runs {
                let block = at % lines * right.pitch + run / in_block * format.block_bytes();
                let weights = format.decode(&bytes[block..], run % in_block, BlockFormat::halves());
                for (step, value) in values(&left[at / lines * runs + run]).into_iter().enumerate()
                {
                    let offset = f64::from(weights.offsets[step / 16]);
                    wanted += value * f64::from(weights.value(step));
                    size += value.abs() * (f64::from(weights.value(step)).abs() + offset.abs());
                }
            }
            let error = (f64::from(got) - wanted).abs();
            assert!(
                error <= 1e-6 * size,
                "{format} {rows}x{lines}, set {number}: {got}, not {wanted}"
            );
        }
    }
}

#[test]
fn every_set_of_instructions_multiplies_every_format() {
    let mut random = RngState { seed: 1, draws: 0 };
    for &format in BlockFormat::ALL {
        // More than a panel's runs, and edges of every tile.
        let runs = 17_usize.next_multiple_of(format.block_len() / RUN);
        for shape @ [rows, lines] in [[1, 5], [3, 1], [4, 32], [7, 41]] {
            let count = lines * (runs * RUN / format.block_len() + 1);
            let mut noise = || std::array::from_fn(|_| random.next_u64() as i32 as f32 / 1e9);
            let left: Vec<_> = (0..rows * runs).map(|_| Rounded::new(&noise())).collect();
            check(format, shape, &blocks(format, count, || random.next_u64() as u8), &left);
            // The largest codes on both sides, which would saturate sums of 16 bits.
            for (byte, sign) in [(0xff, 1.0), (0x7f, -1.0), (0x80, -1.0), (0x80, 1.0)] {
                let left = vec![Rounded::new(&[sign; RUN]); rows * runs];
                check(format, shape, &blocks(format, count, || byte), &left);
            }
        }
    }
}

#[test]
fn rounding_keeps_seven_bits_at_any_size() {
    for size in [0.0, 1e-30, 1e-8, 1.0, 1e5, 1e37] {
        let run: [f32; RUN] = std::array::from_fn(|at| size * (at as f32 * 1.7).cos());
        for (got, wanted) in values(&Rounded::new(&run)).into_iter().zip(run) {
            assert!(
                (got - f64::from(wanted)).abs() <= f64::from(size) / 253.0,
                "{got}, not {wanted}"
            );
        }
    }
    for special in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let run = std::array::from_fn(|at| if at == 20 { special } else { 1.0 });
        assert!(!Rounded::new(&run).scale.is_finite());
    }
}
