//! The operands of the matrix product kernels.

use coracle_shaders::{GATHERING, MatrixLayout};

use super::ShaderBuilder;
use crate::{
    base::SERVES_MODELS,
    executor::gpu::hooks::stride_word,
    ir::{
        graph::Axis,
        program::{Gathering, Matmul, Matrix, Unfolding},
    },
};

impl Matmul {
    pub(crate) fn left_layout(&self) -> MatrixLayout {
        layout(&self.lhs, self.depth)
    }

    pub(crate) fn right_layout(&self) -> MatrixLayout {
        if self.unfolding.is_some() { MatrixLayout::Patches } else { layout(&self.rhs, self.depth) }
    }

    /// How many tiles of this size its results make.
    pub(super) fn tiles(&self, rows: usize, columns: usize) -> usize {
        self.batches * self.lhs.lines.div_ceil(rows) * self.rhs.lines.div_ceil(columns)
    }
}

fn layout(matrix: &Matrix, depth: usize) -> MatrixLayout {
    let is_run_of_quads = |size: usize, stride: isize, other_size: usize, other_stride: isize| {
        matrix.start.view.is_all_aligned()
            && (stride == 1 && size.is_multiple_of(4))
            && (other_size == 1 || other_stride % 4 == 0)
    };
    if is_run_of_quads(depth, matrix.depth_stride, matrix.lines, matrix.line_stride) {
        MatrixLayout::AlongDepth
    } else if is_run_of_quads(matrix.lines, matrix.line_stride, depth, matrix.depth_stride) {
        MatrixLayout::AcrossLines
    } else {
        MatrixLayout::Strided
    }
}

impl ShaderBuilder {
    /// Defines `depth_of(batch)`, the steps that a batch takes. It comes before the hooks of the operands.
    pub(super) fn gathering_hooks(&mut self, matmul: &Matmul) {
        let Some(Gathering { index, held }) = matmul.gathering() else {
            return self.define(
                "depth_of",
                "fn depth_of(batch: u32) -> u32 { return params.depth; }".into(),
            );
        };
        self.is_gathering = true;
        self.param("first_matrix", held.start);
        self.param("matrices", held.len());
        self.address_hook("index_address", &index.view);
        self.element_hook("load_index", index);
        self.define("depth_of", GATHERING.into());
    }

    /// Defines the sizes of an operand, and `<name>_address(batch)`.
    pub(super) fn matrix_place(&mut self, name: &str, matrix: &Matrix) {
        self.param(format!("{name}_lines"), matrix.lines);
        self.param(format!("{name}_line_stride"), stride_word(matrix.line_stride));
        self.param(format!("{name}_depth_stride"), stride_word(matrix.depth_stride));
        if !(SERVES_MODELS && self.is_gathering && name != "lhs") {
            return self.address_hook(&format!("{name}_address"), &matrix.start.view);
        }
        self.address_hook(&format!("{name}_place"), &matrix.start.view);
        let text = format!(
            "fn {name}_address(batch: u32) -> u32 {{ return {name}_place(matrix_of(batch)); }}"
        );
        self.define(&format!("{name}_address"), text);
    }

    /// Defines that, and the functions of `parts/matrix_along_depth.wgsl`.
    pub(super) fn matrix_hooks(&mut self, name: &str, matrix: &Matrix, layout: MatrixLayout) {
        self.matrix_place(name, matrix);
        match layout {
            MatrixLayout::Strided | MatrixLayout::Patches => {
                self.element_hook(&format!("load_{name}"), &matrix.start)
            }
            _ => self.quad_hook(&format!("load_{name}"), &matrix.start),
        }
        self.define(name, layout.loader(name));
    }

    pub(super) fn left_hooks(&mut self, matmul: &Matmul) {
        self.matrix_hooks("lhs", &matmul.lhs, matmul.left_layout());
    }

    pub(super) fn left_power_hook(&mut self, matmul: &Matmul) {
        self.power_hook("lhs_power", matmul.narrowed.map(|it| (it, &matmul.lhs.start)));
    }

    /// `matrix` is its right operand, or the twin of that.
    pub(super) fn right_hooks(&mut self, name: &str, matmul: &Matmul, matrix: &Matrix) {
        self.matrix_hooks(name, matrix, matmul.right_layout());
        if let Some(unfolding) = &matmul.unfolding {
            self.window_hook(&unfolding.patches.window);
            self.unfolding_constants(unfolding);
            self.constant("TRANSPOSED", unfolding.patches.transposed.into());
            self.constant("SUMS_POSITIONS", unfolding.patches.sums_positions.into());
            self.param("image_stride", unfolding.image_stride);
        }
    }

    pub(super) fn unfolding_constants(&mut self, unfolding: &Unfolding) {
        let axes = &unfolding.patches.window.0;
        self.constant("AXES", axes.iter().skip_while(|axis| **axis == Axis::NONE).count().max(1));
        let is_strided = unfolding.patches.transposed && axes.iter().any(|axis| axis.stride > 1);
        self.constant("IS_STRIDED", is_strided.into());
        self.param("first_step", unfolding.first_step);
    }
}
