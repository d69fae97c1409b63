//! The primitives: faer on the CPU, and a workgroup for each matrix on a GPU. They take f32 or f64, and have no gradients.

use bytemuck::Pod;
use coracle_dense::linalg::{Real, Triangle};

use super::operands::epsilon;
use crate::{
    CustomItem, CustomOp, DType, Device, Element, Result, Tensor,
    tensor::built_in::{self, dense_wgsl},
};

/// The most rows or columns that a GPU's kernels take, but for the rows of an LU factorisation.
pub(super) const SMALL: usize = 64;

/// The same for the kernel that turns columns, in which a thread owns a row of two matrices.
pub(super) const SMALL_TO_TURN: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kernel {
    Cholesky,
    Triangular(Triangle),
    Lu {
        is_tall: bool,
    },
    /// These two are for GPUs.
    Reflections,
    Turns,
    /// And these for the CPU.
    Qr {
        is_complete: bool,
    },
    Svd {
        vectors: Option<Extent>,
    },
    Eigh {
        has_vectors: bool,
    },
}

/// Whether there are singular vectors for the null spaces too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Extent {
    Thin,
    Full,
}

impl Kernel {
    pub fn apply(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let dtype = inputs[0].dtype();
        built_in::apply(&(self, dtype), inputs, &|| match dtype {
            DType::F64 => self.op::<f64>(),
            _ => self.op::<f32>(),
        })
    }

    /// Applies it on the CPU, which has no budget, wherever the matrices are and however large.
    pub fn apply_on_host(self, a: &Tensor) -> Result<Tensor> {
        let [rows, columns] = a.sides();
        let result: usize = self.result_shape(&[&[rows, columns]]).iter().product();
        match a.is_on_cpu() && a.has_room_for(result.max(rows * columns)) {
            true => self.apply(&[a]),
            false => self.apply(&[&a.detach().to(&Device::cpu())?])?.to(a.device()),
        }
    }

    fn op<T: Real + Element + Pod>(self) -> CustomOp {
        let (name, wgsl, threads) = match self {
            Self::Cholesky => ("cholesky", dense_wgsl!(CHOLESKY), 64),
            Self::Triangular(_) => ("solve_triangular", dense_wgsl!(TRIANGULAR), 128),
            Self::Lu { is_tall } => ("lu", dense_wgsl!(LU), if is_tall { 256 } else { 32 }),
            Self::Reflections => ("qr", dense_wgsl!(QR), 2 * SMALL),
            Self::Turns => ("svd", dense_wgsl!(JACOBI), 2 * SMALL_TO_TURN),
            Self::Qr { .. } => ("qr", "", 1),
            Self::Svd { .. } => ("svd", "", 1),
            Self::Eigh { .. } => ("eigh", "", 1),
        };
        let (dtype, mut text) = (T::DTYPE, wgsl.to_owned());
        text += &format!(
            "alias Real = {dtype};\nconst THREADS = {threads}u;\nconst EPSILON = {:e};\n",
            epsilon(dtype)
        );
        if let Self::Triangular(Triangle { is_upper, is_unit }) = self {
            text += &format!("const IS_UPPER = {is_upper};\nconst IS_UNIT = {is_unit};\n");
        }
        let op = CustomOp::new(name, text).workgroup(threads).dtype(dtype).input("a", dtype, 2);
        let op = if matches!(self, Self::Triangular(_)) { op.input("b", dtype, 2) } else { op };
        op.shape(move |items| Ok(self.result_shape(items)))
            .cpu(move |item, result: &mut [T]| self.compute(item, result))
    }

    /// Several results follow one another in a vector.
    fn result_shape(self, items: &[&[usize]]) -> Vec<usize> {
        let (rows, columns) = (items[0][0], items[0][1]);
        let rank = rows.min(columns);
        match self {
            Self::Cholesky => items[0].into(),
            Self::Triangular(_) => items[1].into(),
            Self::Lu { .. } => vec![rows * columns + rows + 1],
            Self::Reflections => vec![rows, columns + rows],
            Self::Turns => vec![rows + columns, columns],
            Self::Qr { is_complete } => {
                vec![(rows + columns) * if is_complete { rows } else { rank }]
            }
            Self::Svd { vectors: None } | Self::Eigh { has_vectors: false } => vec![rank],
            Self::Svd { vectors: Some(Extent::Thin) } => vec![rank * (1 + rows + columns)],
            Self::Svd { vectors: Some(Extent::Full) } => {
                vec![rank + rows * rows + columns * columns]
            }
            Self::Eigh { has_vectors: true } => vec![rank + rank * rank],
        }
    }

    fn compute<T: Real + Element + Pod>(
        self,
        item: &CustomItem<'_>,
        result: &mut [T],
    ) -> Result<()> {
        let sides = |input: usize| [0, 1].map(|dim| item.shape(input)[dim]);
        let (matrix, shape @ [rows, columns]) = (item.input::<T>(0)?, sides(0));
        match self {
            Self::Cholesky => T::cholesky(matrix, rows, result),
            Self::Triangular(triangle) => {
                T::solve_triangular(matrix, triangle, item.input(1)?, sides(1), result)
            }
            Self::Lu { .. } => T::lu(matrix, shape, result),
            Self::Qr { .. } => T::qr(matrix, shape, result.len() / (rows + columns), result),
            Self::Svd { vectors } => T::svd(matrix, shape, vectors == Some(Extent::Full), result),
            Self::Eigh { .. } => T::eigh(matrix, rows, result),
            Self::Reflections | Self::Turns => unreachable!("these are for GPUs"),
        }
        Ok(())
    }
}

/// The results that follow one another in the last dimension, in these shapes.
pub(super) fn unpacked<const N: usize>(
    packed: &Tensor,
    shapes: [&[usize]; N],
) -> Result<[Tensor; N]> {
    let parts = packed.split_with_sizes(&shapes.map(|it| it.iter().product()), -1)?;
    let batch = &packed.shape()[..packed.ndim() - 1];
    let shaped =
        parts.iter().zip(shapes).map(|(part, shape)| part.reshape([batch, shape].concat()));
    Ok(shaped.collect::<Result<Vec<_>>>()?.try_into().expect("there is one for each"))
}

/// Whether one kernel takes these square matrices. Otherwise they go in blocks, which page.
pub(super) fn takes_whole(a: &Tensor) -> bool {
    let size = a.sides()[0];
    size <= 1 || (a.has_room_for(size * size) && (a.is_on_cpu() || size <= SMALL))
}

/// Where to cut a side in two, so that the blocks end up as large as a kernel takes.
pub(super) fn first_block(size: usize) -> usize {
    size.next_power_of_two() / 2
}
