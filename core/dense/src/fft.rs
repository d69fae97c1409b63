//! Discrete Fourier transforms of one signal. Each thread keeps its plans and its scratch space.

use std::cell::RefCell;

use num_complex::Complex32;
use realfft::RealFftPlanner;
use rustfft::{FftDirection, FftPlanner};

/// A planner remembers every length, so after so many it starts afresh.
const MAX_LENGTHS: usize = 64;

struct Plans {
    complex: FftPlanner<f32>,
    real: RealFftPlanner<f32>,
    lengths: Vec<usize>,
    scratch: Vec<Complex32>,
    /// A real transform overwrites its input.
    signal: Vec<f32>,
}

impl Plans {
    fn new() -> Self {
        let (lengths, scratch, signal) = Default::default();
        Self { complex: FftPlanner::new(), real: RealFftPlanner::new(), lengths, scratch, signal }
    }
}

fn with_plans(len: usize, work: impl FnOnce(&mut Plans)) {
    thread_local!(static PLANS: RefCell<Plans> = RefCell::new(Plans::new()));
    PLANS.with_borrow_mut(|plans| {
        if !plans.lengths.contains(&len) {
            if plans.lengths.len() == MAX_LENGTHS {
                *plans = Plans::new();
            }
            plans.lengths.push(len);
        }
        work(plans);
    });
}

fn rescale(spectrum: &mut [Complex32], scale: f32) {
    if scale != 1.0 {
        spectrum.iter_mut().for_each(|it| *it *= scale);
    }
}

/// Fills `spectrum`, which is as long as `signal`.
pub fn complex(signal: &[Complex32], is_inverse: bool, scale: f32, spectrum: &mut [Complex32]) {
    with_plans(signal.len(), |plans| {
        let direction = if is_inverse { FftDirection::Inverse } else { FftDirection::Forward };
        let plan = plans.complex.plan_fft(signal.len(), direction);
        plans.scratch.resize(plan.get_immutable_scratch_len(), Complex32::ZERO);
        plan.process_immutable_with_scratch(signal, spectrum, &mut plans.scratch);
    });
    rescale(spectrum, scale);
}

/// Fills `spectrum` with the first `n / 2 + 1` frequencies of a signal of length `n`.
pub fn real(signal: &[f32], scale: f32, spectrum: &mut [Complex32]) {
    with_plans(signal.len(), |plans| {
        let plan = plans.real.plan_fft_forward(signal.len());
        plans.scratch.resize(plan.get_scratch_len(), Complex32::ZERO);
        signal.clone_into(&mut plans.signal);
        plan.process_with_scratch(&mut plans.signal, spectrum, &mut plans.scratch)
            .expect("the lengths fit");
    });
    rescale(spectrum, scale);
}
