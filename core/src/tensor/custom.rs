//! Ops that users write.

use std::{fmt, sync::Arc};

use super::{
    Tensor,
    dims::{broadcast_shapes, element_count},
    tape::Pull,
};
use crate::{
    CustomItem, DType, DeviceKind, Element, Result, Shareable,
    ir::graph::{CustomCall, CustomInput, CustomKernel, Dims, Op},
};

/// With the result, that is one less than the storage buffers that any WebGPU device binds.
const MAX_INPUTS: usize = 6;
/// The largest workgroup that any WebGPU device runs.
const MAX_THREADS: usize = 256;
/// What the text around an op's own declares.
const TAKEN: &str = "element item main result result_len result_size store";

trait ShapeRule: Fn(&[&[usize]]) -> Result<Vec<usize>> + Shareable {}
impl<F: Fn(&[&[usize]]) -> Result<Vec<usize>> + Shareable> ShapeRule for F {}

trait GradientRule: Fn(&CustomGradient<'_>) -> Result<Vec<Option<Tensor>>> + Shareable {}
impl<F: Fn(&CustomGradient<'_>) -> Result<Vec<Option<Tensor>>> + Shareable> GradientRule for F {}

/// What a [`CustomOp`]'s gradient is computed from. These are whole tensors, and not items.
#[non_exhaustive]
pub struct CustomGradient<'a> {
    /// The op's inputs, in the dtypes that it declares.
    pub inputs: &'a [Tensor],
    /// What it gave.
    pub result: &'a Tensor,
    /// The gradient of that.
    pub grad: &'a Tensor,
}

/// An op of your own, in WGSL. Make it once and apply it often: its programs are then cached.
///
/// The op works on *items*, which are the last few dimensions of each input. The dimensions before
/// those are broadcast, and the pager may split the work along them.
///
/// ```
/// # use coracle::{CustomOp, DType, Device, Tensor};
/// # pollster::block_on(async {
/// let wgsl = "fn element(index: u32) -> f32 { return row(index + 1) - row(index); }";
/// let steps = CustomOp::new("steps", wgsl)
///     .input("row", DType::F32, 1)
///     .shape(|items| Ok(vec![items[0][0].saturating_sub(1)]))
///     .cpu(|item, result: &mut [f32]| {
///         let pairs = item.input::<f32>(0)?.windows(2);
///         result.iter_mut().zip(pairs).for_each(|(step, pair)| *step = pair[1] - pair[0]);
///         Ok(())
///     });
///
/// let x = Tensor::from_slice(&[1f32, 4., 9., 2., 2., 7.], [2, 3], &Device::auto().await?)?;
/// assert_eq!(steps.apply(&[&x])?.to_vec::<f32>().await?, [3., 5., 0., 5.]);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    kernel: Arc<CustomKernel>,
    shape: Arc<dyn ShapeRule>,
    gradient: Option<Arc<dyn GradientRule>>,
    /// What the CPU version writes.
    cpu_result: Option<DType>,
}

const OP: &str = "custom op";

fn is_wgsl_type(dtype: DType) -> bool {
    dtype == dtype.widened() && dtype != DType::I64
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(|it: char| it.is_ascii_alphabetic())
        && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
}

macro_rules! require_of {
    ($op:expr, $condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($op.kernel.error(format_args!($($message)+)));
        }
    }};
}

impl CustomOp {
    /// `wgsl` defines `fn element(index: u32) -> f32`, which gives one element of an item's result.
    pub fn new(name: impl Into<String>, wgsl: impl Into<String>) -> Self {
        let kernel = CustomKernel {
            name: name.into(),
            wgsl: wgsl.into(),
            inputs: Vec::new(),
            result: DType::F32,
            threads: None,
            cpu: None,
        };
        let shape = Arc::new(|items: &[&[usize]]| Ok(items[0].to_vec()));
        Self { kernel: Arc::new(kernel), shape, gradient: None, cpu_result: None }
    }

    /// Declares the next input, whose last `dims` dimensions are an item. `dtype` is f32, i32, u32, f64,
    /// or c64, which is a `vec2<f32>` in the WGSL.
    ///
    /// For an input `x`, the WGSL can call `x(index)`, which gives 0 outside the item, `x_len()` and
    /// `x_size(dim)`. There are `result_len()` and `result_size(dim)` too.
    pub fn input(mut self, name: impl Into<String>, dtype: DType, dims: usize) -> Self {
        Arc::make_mut(&mut self.kernel).inputs.push(CustomInput { name: name.into(), dtype, dims });
        self
    }

    /// The shape of an item's result, from those of the inputs' items. It is the place to refuse
    /// shapes. The default is that of the first.
    pub fn shape(
        self,
        rule: impl Fn(&[&[usize]]) -> Result<Vec<usize>> + Shareable + 'static,
    ) -> Self {
        Self { shape: Arc::new(rule), ..self }
    }

    /// The result's dtype: any that an input may have. The default is f32.
    pub fn dtype(mut self, dtype: DType) -> Self {
        Arc::make_mut(&mut self.kernel).result = dtype;
        self
    }

    /// Gives each item a workgroup of so many threads, which may share memory and use barriers. The
    /// WGSL then defines `fn item(thread: u32)`, and must call `store(index, value)` for every
    /// element of the result.
    pub fn workgroup(mut self, threads: usize) -> Self {
        Arc::make_mut(&mut self.kernel).threads = Some(threads);
        self
    }

    /// Makes it differentiable. `rule` gives a gradient for each input, or `None` for zeros. One that
    /// still has dimensions along which its input was broadcast is summed over them.
    pub fn gradient(
        self,
        rule: impl Fn(&CustomGradient<'_>) -> Result<Vec<Option<Tensor>>> + Shareable + 'static,
    ) -> Self {
        Self { gradient: Some(Arc::new(rule)), ..self }
    }

    /// Lets it run on the CPU device. `compute` fills one item's result, which starts as zeros.
    pub fn cpu<T: Element + bytemuck::Pod>(
        mut self,
        compute: impl Fn(&CustomItem<'_>, &mut [T]) -> Result<()> + Shareable + 'static,
    ) -> Self {
        let on_words = move |item: &CustomItem<'_>, words: &mut [u32]| {
            compute(item, bytemuck::cast_slice_mut(words))
        };
        Arc::make_mut(&mut self.kernel).cpu = Some(Arc::new(on_words));
        Self { cpu_result: Some(T::DTYPE), ..self }
    }

    /// Checks the inputs now, and runs lazily like any op. A mistake in the WGSL is an
    /// [`ErrorKind::Shader`](crate::ErrorKind::Shader) from the first eval on a GPU.
    #[cfg_attr(feature = "anomaly", track_caller)]
    pub fn apply(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        #[cfg(feature = "anomaly")]
        let _call = super::autograd::anomaly::enter(OP);
        self.check_definition()?;
        let (inputs, items, shapes) = self.take(inputs)?;
        let result =
            Dims::from_slice(&(self.shape)(&shapes.iter().map(|it| &it[..]).collect::<Vec<_>>())?);
        let shape = [&items[..], &result].concat();
        require_of!(
            self,
            element_count(OP, &shape)? == 0 || inputs.iter().all(|it| it.numel() > 0),
            "an input is empty, and the result is not"
        );
        let mut operands = Vec::new();
        for (input, item) in inputs.iter().zip(&shapes) {
            operands.push(input.detach().contiguous()?.broadcast(&[&items[..], item].concat()));
        }
        let may_fail = inputs[0].device().info().kind == DeviceKind::Cpu;
        let call = CustomCall { kernel: self.kernel.clone(), inputs: shapes, result, may_fail };
        let (op, operands) = (Op::Custom(Box::new(call)), operands.iter().collect::<Vec<_>>());
        let result = Tensor::compute(OP, op, &operands, &[], &shape, self.kernel.result)?;
        let (op, saved, kept) = (self.clone(), result.clone(), inputs.clone());
        let rule = move |pull: &Pull<'_>| op.gradients(pull, &kept, &saved);
        Ok(result.record_jointly(&inputs.iter().collect::<Vec<_>>(), rule))
    }

    fn check_definition(&self) -> Result<()> {
        let CustomKernel { inputs, result, threads, .. } = &*self.kernel;
        require_of!(self, (1..=MAX_INPUTS).contains(&inputs.len()), "it needs 1 to 6 inputs");
        for (at, CustomInput { name, dtype, .. }) in inputs.iter().enumerate() {
            let stem = name.strip_suffix("_len").or(name.strip_suffix("_size"));
            let is_new = inputs[..at].iter().all(|it| it.name != *name)
                && stem.is_none_or(|stem| inputs.iter().all(|it| it.name != stem))
                && !TAKEN.split(' ').any(|it| it == name);
            require_of!(self, is_identifier(name) && is_new, "an input cannot be named \"{name}\"");
            require_of!(
                self,
                is_wgsl_type(*dtype),
                "{name} must be f32, i32, u32, f64 or c64, not {dtype}"
            );
        }
        require_of!(
            self,
            is_wgsl_type(*result),
            "its result must be f32, i32, u32, f64 or c64, not {result}"
        );
        let written = self.cpu_result.unwrap_or(*result);
        require_of!(self, written == *result, "its CPU version writes {written}, not {result}");
        let fits = threads.is_none_or(|it| (1..=MAX_THREADS).contains(&it));
        require_of!(self, fits, "a workgroup has 1 to {MAX_THREADS} threads");
        Ok(())
    }

    /// The inputs in their declared dtypes, the shape that counts the items, and those of one item.
    fn take(&self, given: &[&Tensor]) -> Result<(Vec<Tensor>, Dims, Vec<Dims>)> {
        let declared = &self.kernel.inputs;
        let (wanted, count) = (declared.len(), given.len());
        require_of!(self, count == wanted, "it takes {wanted} inputs, not {count}");
        require_of!(
            self,
            self.kernel.cpu.is_some() || given[0].device().info().kind != DeviceKind::Cpu,
            "it has no CPU version; give it one, or use a GPU"
        );
        let (mut inputs, mut items, mut shapes) = (Vec::new(), Dims::new(), Vec::new());
        for (input, CustomInput { name, dtype, dims }) in given.iter().zip(declared) {
            require_of!(
                self,
                input.ndim() >= *dims,
                "{name} needs {dims} dimensions, and is {input:?}"
            );
            require_of!(
                self,
                (dtype.is_inexact() || !input.dtype().is_inexact())
                    && (*dtype == DType::F64 || input.dtype() != DType::F64),
                "{name} takes {dtype}, and is {input:?}; cast it"
            );
            let (leading, item) = input.shape().split_at(input.ndim() - dims);
            items = broadcast_shapes("before the items", &items, leading)
                .map_err(|error| self.kernel.error(format_args!("{name} is {input:?}; {error}")))?;
            shapes.push(Dims::from_slice(item));
            // The host can see whether its integers fit, and the device's would wrap around.
            let narrows = input.dtype() == DType::I64 && dtype.is_integer();
            let input = if narrows { input.narrowed_on_host(OP)? } else { Some((*input).clone()) };
            let uncast =
                || self.kernel.error(format_args!("{name} takes {dtype}, not i64; cast it"));
            inputs.push(input.ok_or_else(uncast)?.to_dtype(*dtype)?);
        }
        Ok((inputs, items, shapes))
    }

    fn gradients(
        &self,
        pull: &Pull<'_>,
        inputs: &[Tensor],
        result: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let Some(rule) = &self.gradient else {
            let problem = format_args!("it has no gradient; give it one, or detach its inputs");
            return Err(self.kernel.error(problem));
        };
        let grads =
            rule(&CustomGradient { inputs, result: &pull.result(result), grad: pull.grad })?;
        let (wanted, count) = (inputs.len(), grads.len());
        require_of!(self, count == wanted, "it has {wanted} inputs, but gave {count} gradients");
        pull.each(|at| {
            let (input, CustomInput { name, dims, .. }) = (&inputs[at], &self.kernel.inputs[at]);
            let Some(grad) = &grads[at] else { return Ok(input.zeros_like()) };
            let is_broadcast = broadcast_shapes("", input.shape(), grad.shape())
                .is_ok_and(|shape| *shape == *grad.shape());
            require_of!(
                self,
                is_broadcast
                    && grad.shape().ends_with(&input.shape()[input.ndim() - dims..])
                    && grad.device() == input.device(),
                "{grad:?} cannot be the gradient of {name}, which is {input:?}"
            );
            grad.summed_to(input.shape())
        })
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CustomOp({})", self.kernel.name)
    }
}
