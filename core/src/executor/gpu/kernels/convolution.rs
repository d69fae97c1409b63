//! Launches `convolve_direct.wgsl`. Other convolutions are matrix products with patches.

use coracle_shaders::Kernel;

use super::{Candidate, Shader, ShaderBuilder};
use crate::{
    KernelStyle, Result,
    base::Lane,
    ir::{
        graph::{Axis, Patches},
        program::{Epilogue, MAX_MATVEC_ROWS, Matmul},
    },
};

/// Adds it to the other candidates, if the product is a convolution that it suits.
pub(super) fn among(
    mut all: Vec<Candidate>,
    matmul: &Matmul,
    style: KernelStyle,
) -> Vec<Candidate> {
    let (Some(unfolding), rows) = (&matmul.unfolding, matmul.lhs.lines) else { return all };
    match style {
        KernelStyle::Software => {
            let quads = if matmul.rhs.lines >= 512 { 2 } else { 1 };
            all.insert(0, Candidate::Direct { rows: rows.next_power_of_two().min(32), quads });
        }
        // The gradient of a weight has too few columns to fill a GPU this way.
        KernelStyle::Hardware if rows <= MAX_MATVEC_ROWS && !unfolding.patches.sums_positions => {
            all.insert(0, Candidate::Direct { rows, quads: 1 });
        }
        KernelStyle::Hardware => {}
    }
    all
}

pub(super) fn direct(
    matmul: &Matmul,
    epilogue: &Epilogue,
    mut shader: ShaderBuilder,
    [rows, quads]: [usize; 2],
    style: KernelStyle,
) -> Result<Shader> {
    let unfolding = matmul.unfolding.as_ref().expect("it is a candidate for convolutions alone");
    let Patches { window, transposed, sums_positions } = unfolding.patches;
    let threads = if style == KernelStyle::Software { 8 } else { 64 };
    shader.constant("WORKGROUP_SIZE", threads);
    shader.constant("ROWS", rows);
    shader.constant("QUADS", quads);
    shader.unfolding_constants(unfolding);
    // Results that are narrower than a word need no atomics if a thread has whole quads of them.
    let owns_words =
        epilogue.needs_atomics(false) && !epilogue.needs_atomics(matmul.has_whole_quads());
    shader.constant("THREAD_STEP", if owns_words { 4 } else { 1 });
    shader.constant("PART_STEP", if owns_words { 1 } else { threads });
    shader.store_hook(epilogue, Lane::F32, owns_words);
    for (name, matrix) in [("lhs", &matmul.lhs), ("rhs", &matmul.rhs)] {
        shader.matrix_place(name, matrix);
        shader.element_hook(&format!("load_{name}"), &matrix.start);
    }

    // Transposed, the image has the window's outputs, `stride` apart, and the taps go backwards.
    let fields = |it: Axis| match transposed {
        true => {
            [it.input, 1, it.kernel, it.dilation.wrapping_neg(), it.output, it.padding, it.stride]
        }
        false => {
            [it.output, it.stride, it.kernel, it.dilation, it.input, it.padding.wrapping_neg(), 1]
        }
    };
    let [z, y, x] = window.0.map(fields);
    let [positions, position_strides, taps, tap_strides, image, origin, spacing] =
        std::array::from_fn(|at| shader.vector_param([x[at], y[at], z[at]]));
    let plane = if transposed { window.outputs() } else { window.inputs() };
    let [image_stride, plane] = [unfolding.image_stride, plane].map(|it| shader.unnamed_param(it));
    let mut walks = [
        format!("Walk({positions}, {position_strides}, {image_stride})"),
        format!("Walk({taps}, {tap_strides}, {plane})"),
    ];
    walks.rotate_left(sums_positions.into());
    let [across, along] = walks;
    let text = format!(
        "fn column_walk() -> Walk {{ return {across}; }}
fn depth_walk() -> Walk {{ return {along}; }}
fn image_sizes() -> vec3<u32> {{ return {image}; }}
fn origin() -> vec3<u32> {{ return {origin}; }}
fn spacing() -> vec3<u32> {{ return {spacing}; }}"
    );
    shader.define("walks", text);
    shader.finish(Kernel::CONVOLVE_DIRECT, matmul.tiles(rows, threads * quads * 4))
}
