//! What a graph holds of a [`CustomOp`](crate::CustomOp).

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::Dims;
use crate::{DType, Element, Error, Result, Shareable};

pub(crate) trait CpuVersion:
    Fn(&CustomItem<'_>, &mut [u32]) -> Result<()> + Shareable
{
}
impl<F: Fn(&CustomItem<'_>, &mut [u32]) -> Result<()> + Shareable> CpuVersion for F {}

#[derive(Clone)]
pub(crate) struct CustomInput {
    pub name: String,
    pub dtype: DType,
    /// How many of its last dimensions make an item.
    pub dims: usize,
}

#[derive(Clone)]
pub(crate) struct CustomKernel {
    pub name: String,
    pub wgsl: String,
    pub inputs: Vec<CustomInput>,
    pub result: DType,
    /// If a workgroup owns an item, its size.
    pub threads: Option<usize>,
    pub cpu: Option<Arc<dyn CpuVersion>>,
}

// SAFETY: a browser has one thread.
#[cfg(target_arch = "wasm32")]
unsafe impl Sync for CustomKernel {}
// SAFETY: as above.
#[cfg(target_arch = "wasm32")]
unsafe impl Send for CustomKernel {}

/// A kernel, with the shapes of one item.
#[derive(Clone)]
pub(crate) struct CustomCall {
    pub kernel: Arc<CustomKernel>,
    pub inputs: Vec<Dims>,
    pub result: Dims,
    /// It runs the CPU version, which can return an error.
    pub may_fail: bool,
}

impl CustomKernel {
    pub fn error(&self, message: fmt::Arguments<'_>) -> Error {
        Error::formatted("custom op", format_args!("{}: {message}", self.name))
    }
}

impl CustomCall {
    pub fn input_len(&self, input: usize) -> usize {
        self.inputs[input].iter().product()
    }

    pub fn result_len(&self) -> usize {
        self.result.iter().product()
    }

    /// How many leading dimensions count the items, given how many the first operand has in all.
    pub fn item_dims(&self, first_ndim: usize) -> usize {
        first_ndim - self.inputs[0].len()
    }
}

/// Functions cannot be compared, so a kernel equals itself alone.
impl PartialEq for CustomCall {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.kernel, &other.kernel)
            && (self.inputs == other.inputs && self.result == other.result)
    }
}

impl Eq for CustomCall {}

impl Hash for CustomCall {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.kernel).hash(state);
    }
}

impl fmt::Debug for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.kernel.name)
    }
}

/// One item of each input, for a [`CustomOp`](crate::CustomOp)'s CPU version.
pub struct CustomItem<'a> {
    call: &'a CustomCall,
    inputs: &'a [&'a [u32]],
}

impl<'a> CustomItem<'a> {
    pub(crate) fn new(call: &'a CustomCall, inputs: &'a [&'a [u32]]) -> Self {
        Self { call, inputs }
    }

    /// The elements of an input, in row-major order. `T` must be the dtype that it was declared with.
    pub fn input<T: Element + bytemuck::Pod>(&self, at: usize) -> Result<&'a [T]> {
        let kernel = &self.call.kernel;
        match kernel.inputs.get(at).is_some_and(|it| it.dtype == T::DTYPE) {
            true => Ok(bytemuck::cast_slice(self.inputs[at])),
            false => Err(kernel.error(format_args!("it has no {} input at place {at}", T::DTYPE))),
        }
    }

    /// The shape of an input's item, which is empty if there is no such input.
    pub fn shape(&self, at: usize) -> &'a [usize] {
        self.call.inputs.get(at).map_or(&[], |it| it)
    }
}
