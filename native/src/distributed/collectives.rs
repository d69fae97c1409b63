//! Collectives on tensors. They go through the host, and no gradient flows through them.

use coracle::{Error, Result, Tensor};

use super::{World, buckets};
use crate::Wait;

/// MPI counts in 32 bits.
pub(super) const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReduceOp {
    /// Their sum.
    Sum,
    /// Their mean, for floats.
    Mean,
    /// The least.
    Min,
    /// The greatest.
    Max,
}

fn require(holds: bool, op: &'static str, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(op, problem())) }
}

fn check_size(op: &'static str, bytes: u64) -> Result<()> {
    require(bytes <= MAX_MESSAGE_BYTES as u64, op, || "it takes at most 1 GiB from a rank".into())
}

impl World {
    /// Ranks that differ here would get wrong numbers, or hang.
    fn agree_on_call(
        &self,
        op: &str,
        tensor: &Tensor,
        shape: &[usize],
        setting: &str,
    ) -> Result<()> {
        self.agree("a collective", &format!("{op} of {} {shape:?}{setting}", tensor.dtype()))
    }

    /// The tensor that rank `root` gives. Of the others' only the shape, dtype and device count.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Tensor> {
        const OP: &str = "broadcast";
        self.agree_on_call(OP, tensor, tensor.shape(), &format!(" from rank {root}"))?;
        require(root < self.size(), OP, || {
            format!("there is no rank {root} among {}", self.size())
        })?;
        Ok(buckets::broadcast(self, vec![tensor.detach()], root)?.remove(0))
    }

    /// Combines all ranks' tensors, element by element, in 32 bits.
    pub fn all_reduce(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.reduce("all_reduce", tensor, op, false)
    }

    /// This rank's part of an [`all_reduce`](Self::all_reduce), cut along the first dimension. The
    /// number of ranks must divide that.
    pub fn reduce_scatter(&self, tensor: &Tensor, op: ReduceOp) -> Result<Tensor> {
        self.reduce("reduce_scatter", tensor, op, true)
    }

    fn reduce(
        &self,
        name: &'static str,
        tensor: &Tensor,
        op: ReduceOp,
        scatters: bool,
    ) -> Result<Tensor> {
        self.agree_on_call(name, tensor, tensor.shape(), &format!(" by {op:?}"))?;
        let (dtype, mut shape) = (tensor.zeros_like().dtype(), tensor.shape().to_vec());
        require(op != ReduceOp::Mean || dtype.is_float() || dtype.is_complex(), name, || {
            format!("a mean needs floats, not {dtype}")
        })?;
        let compares = matches!(op, ReduceOp::Min | ReduceOp::Max);
        require(!(compares && dtype.is_complex()), name, || {
            "complex numbers have no order".into()
        })?;
        if scatters {
            let divides = shape.first().is_some_and(|it| it % self.size() == 0);
            require(divides, name, || {
                format!("{} ranks cannot share the rows of {shape:?}", self.size())
            })?;
            check_size(name, dtype.size().max(4) as u64 * tensor.numel() as u64)?;
            shape[0] /= self.size();
        }
        let Some(link) = &self.link else { return Ok(tensor.detach()) };
        let wide = dtype.widened();
        let bytes =
            link.reduce(&tensor.detach().to_dtype(wide)?.to_bytes().wait()?, wide, op, scatters);
        let result = buckets::received(bytes, &shape, wide, tensor.device())?;
        if op == ReduceOp::Mean { result.div(self.size() as f64)? } else { result }.to_dtype(dtype)
    }

    /// All ranks' tensors, joined along the first dimension, whose size may differ between them. A
    /// single number counts as one row.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Tensor> {
        const OP: &str = "all_gather";
        let own = if tensor.ndim() == 0 { tensor.detach().unsqueeze(0)? } else { tensor.detach() };
        self.agree_on_call(OP, &own, &own.shape()[1..], " in each row")?;
        let Some(link) = &self.link else { return Ok(own) };
        let mut rows = vec![0.0; self.size()];
        rows[self.rank()] = own.shape()[0] as f64;
        let rows: Vec<_> = self.sum(&rows).into_iter().map(|it| it as usize).collect();
        let row_bytes = own.dtype().bytes(own.shape()[1..].iter().product()) as usize;
        let longest = rows.iter().max().unwrap_or(&0) * row_bytes;
        check_size(OP, longest as u64)?;

        let mut bytes = own.to_bytes().wait()?;
        bytes.resize(longest, 0);
        let padded = link.all_gather(&bytes);
        let parts = rows
            .iter()
            .enumerate()
            .map(|(rank, rows)| &padded[rank * longest..][..rows * row_bytes]);
        let shape = [&[rows.iter().sum()], &own.shape()[1..]].concat();
        buckets::received(parts.collect::<Vec<_>>().concat(), &shape, own.dtype(), own.device())
    }
}
