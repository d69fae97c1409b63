//! Calls the rows of `science_table.rs`.

use coracle::{
    BagMode, BagOptions, CtcOptions, Indexing, QuantileMethod, SampleMode, SampleOptions,
    SamplePadding,
    fft::{self, Norm, StftOptions},
    linalg::{self, Cutoff, MatrixNorm, QrMode, Triangle},
};

use super::*;

include!("../science_table.rs");
include!("../science_helpers.rs");

impl Parameter<'_> for MatrixNorm {
    fn read(arguments: &mut Arguments<'_>) -> Self {
        match usize::read(arguments) {
            0 => Self::Frobenius,
            1 => Self::Nuclear,
            _ => Self::Order(f64::read(arguments)),
        }
    }
}

/// Like `callOp`.
#[wasm_bindgen(js_name = callScienceOp)]
pub fn call_science_op(
    row: usize,
    place: usize,
    numbers: &[f64],
    tensors: &[u32],
    device: Option<u32>,
    is_recording: bool,
) -> Thrown<JsValue> {
    let ops = [MORE_ROWS, LINALG_ROWS, FFT_ROWS].into_iter().flatten().nth(row);
    call(
        ops.expect("the TypeScript comes from the same table")[place],
        numbers,
        tensors,
        device,
        is_recording,
    )
}
