// Every op of JS and Python. `ops.rs` makes the calls from this table, and `cargo xtask web` makes the
// TypeScript, so the two cannot differ. The crate in `python/` does the same for its language.
//
// A row is `names(positional; options) -> result = body;`. Defaults are JSON. Without a body it calls
// the Rust method of that name. A row whose first parameter is `x` is a method, and others are
// functions. `cargo xtask test` fails if a public method of `Tensor` has no binding.

words! {
    DType {
        "f32" => DType::F32, "f16" => DType::F16, "bf16" => DType::BF16, "i32" => DType::I32,
        "u32" => DType::U32, "u8" => DType::U8, "bool" => DType::Bool, "i64" => DType::I64, "f64" => DType::F64, "c64" => DType::C64,
    }
    Reduction {
        "mean" => Reduction::Mean, "sum" => Reduction::Sum, "none" => Reduction::None,
        "batchmean" => Reduction::BatchMean,
    }
    ScatterReduce {
        "sum" => ScatterReduce::Sum, "prod" => ScatterReduce::Prod, "mean" => ScatterReduce::Mean,
        "amax" => ScatterReduce::Amax, "amin" => ScatterReduce::Amin,
    }
    PadMode {
        "constant" => PadMode::Constant(0.0), "reflect" => PadMode::Reflect,
        "replicate" => PadMode::Replicate, "circular" => PadMode::Circular,
    }
    Interpolation {
        "nearest" => Interpolation::Nearest, "nearest-exact" => Interpolation::NearestExact,
        "area" => Interpolation::Area, "linear" => LINEAR, "bilinear" => LINEAR,
        "trilinear" => LINEAR, "bicubic" => Interpolation::Cubic { align_corners: false },
    }
    Rounding { "none" => Rounding::None, "trunc" => Rounding::Trunc, "floor" => Rounding::Floor, }
    Approximation { "none" => Approximation::None, "tanh" => Approximation::Tanh, }
}

// The methods in core's table of scalar functions need no row here.
macro_rules! functions {
    (
        unary {$(
            $($(#[$doc1:meta])+ $unary:ident $operands1:tt -> $yields1:ident;)*
            $name1:ident $code1:tt => $gradients1:tt
        )+}
        binary {$(
            $($(#[$doc2:meta])+ $binary:ident $operands2:tt -> $yields2:ident;)*
            $name2:ident $code2:tt => $gradients2:tt
        )+}
        ternary $ternary:tt
    ) => {
        functions!([$($($unary)*)+] [$($($binary)*)+]);
    };
    ([$($unary:ident)+] [$($binary:ident)+]) => {
        ops! {
            const SCALAR_ROWS;
            $($unary),+ (x: &Tensor) -> Tensor;
            $($binary),+ (x: &Tensor, other: Operand) -> Tensor;
        }
    };
}

include!("../../../core/src/base/function/table.rs");

ops! {
    const ROWS;

    // Making tensors

    zeros, ones(shape: &[i64]; dtype: DType = "f32", device: &Device) -> Tensor;
    full(shape: &[i64], value: Scalar; dtype: DType = "f32", device: &Device) -> Tensor;
    eye(size: usize; dtype: DType = "f32", device: &Device) -> Tensor;
    /// From `start` up to `end`, or from 0 up to the only number. Integers give `i32`, or `i64` if they need it.
    arange(start: Scalar, end: Option<Scalar>, step: Scalar = 1; device: &Device) -> Tensor =
        Tensor::arange_by(end.map_or(0.into(), |_| start), end.unwrap_or(start), step, device);
    linspace(start: f64, end: f64, steps: usize; device: &Device) -> Tensor;
    rand, randn(shape: &[i64]; device: &Device) -> Tensor;
    randint(low: i32, high: i32, shape: &[i64]; device: &Device) -> Tensor;
    randperm(count: usize; device: &Device) -> Tensor;
    zeros_like(x: &Tensor) -> Tensor = Ok(x.zeros_like());
    ones_like(x: &Tensor) -> Tensor = Ok(x.ones_like());
    full_like(x: &Tensor, value: Scalar) -> Tensor;
    bernoulli(x: &Tensor) -> Tensor;
    /// Zeroes each element with probability `p`, and scales the rest up.
    dropout(x: &Tensor, p: f64 = 0.5) -> Tensor;
    multinomial(x: &Tensor, num_samples: usize; replacement: bool = false) -> Later<Tensor> =
        later!(x => x.multinomial(num_samples, replacement).await);

    // Elementwise

    abs, atan, frac, log10, reciprocal, square, isfinite, isinf, isnan, logical_not,
    bitwise_not(x: &Tensor) -> Tensor;
    remainder, fmod, floor_divide, logaddexp(x: &Tensor, other: Operand) -> Tensor;
    logical_and, logical_or, logical_xor(x: &Tensor, other: &Tensor) -> Tensor;
    div(x: &Tensor, other: Operand; rounding_mode: Rounding = "none") -> Tensor =
        match rounding_mode {
            Rounding::None => x.div(other),
            Rounding::Trunc => x.div_trunc(other),
            Rounding::Floor => x.floor_divide(other),
        };
    /// `other / this`
    rdiv(x: &Tensor, other: Operand) -> Tensor;
    pow(x: &Tensor, exponent: Operand) -> Tensor;
    /// Ties go to even, unlike with `Math.round`.
    round(x: &Tensor; decimals: Option<i32>) -> Tensor =
        decimals.map_or_else(|| x.round(), |decimals| x.round_to(decimals));
    lerp(x: &Tensor, end: &Tensor, weight: Operand) -> Tensor;
    clamp(x: &Tensor, min: Option<Operand>, max: Option<Operand>) -> Tensor = match (min, max) {
        (Some(min), Some(max)) => x.clamp(min, max),
        (Some(min), None) => x.clamp_min(min),
        (None, Some(max)) => x.clamp_max(max),
        (None, None) => Ok(x.clone()),
    };
    nan_to_num(x: &Tensor; nan: f64 = 0, posinf: Option<f64>, neginf: Option<f64>) -> Tensor;
    isclose(x: &Tensor, other: &Tensor; rtol: f64 = 1e-5, atol: f64 = 1e-8, equal_nan: bool = false) -> Tensor;
    masked_fill(x: &Tensor, mask: &Tensor, value: Operand) -> Tensor;
    r#where(condition: &Tensor, input: Operand, other: Operand) -> Tensor =
        condition.where_cond(input, other);
    /// Converts the elements. Floats round to nearest, or towards zero into an integer.
    to(x: &Tensor, dtype: DType) -> Tensor = x.to_dtype(dtype);

    // Activations

    silu, mish, hardswish, hardsigmoid, logsigmoid(x: &Tensor) -> Tensor;
    gelu(x: &Tensor; approximate: Approximation = "none") -> Tensor = match approximate {
        Approximation::None => x.gelu(),
        Approximation::Tanh => x.gelu_tanh(),
    };
    leaky_relu(x: &Tensor, negative_slope: f64 = 0.01) -> Tensor;
    prelu(x: &Tensor, weight: &Tensor) -> Tensor;
    elu(x: &Tensor, alpha: f64 = 1) -> Tensor;
    softplus(x: &Tensor; beta: f64 = 1, threshold: f64 = 20) -> Tensor;
    hardtanh(x: &Tensor, min_val: f64 = -1, max_val: f64 = 1) -> Tensor;
    glu, softmax, log_softmax(x: &Tensor, dim: isize = -1) -> Tensor;

    // Reductions and order

    sum, mean, prod, amax, amin, any, all, logsumexp(x: &Tensor, dim: &[i64] = []; keepdim: bool = false) -> Tensor;
    var, std(x: &Tensor, dim: &[i64] = []; correction: f64 = 1, keepdim: bool = false) -> Tensor;
    vector_norm(x: &Tensor, ord: f64 = 2, dim: &[i64] = []; keepdim: bool = false) -> Tensor;
    count_nonzero(x: &Tensor, dim: &[i64] = []) -> Tensor;
    argmax(x: &Tensor, dim: Option<isize>; keepdim: bool = false) -> Tensor =
        position(Tensor::argmax, x, dim, keepdim);
    argmin(x: &Tensor, dim: Option<isize>; keepdim: bool = false) -> Tensor =
        position(Tensor::argmin, x, dim, keepdim);
    /// The values and their indices. `amax` and `amin` give the values alone.
    max_dim, min_dim(x: &Tensor, dim: isize; keepdim: bool = false) -> (Tensor, Tensor);
    cumsum, cumprod(x: &Tensor, dim: isize) -> Tensor;
    /// The values and their indices. It is stable.
    sort(x: &Tensor, dim: isize = -1; descending: bool = false) -> (Tensor, Tensor);
    argsort(x: &Tensor, dim: isize = -1; descending: bool = false) -> Tensor;
    /// The values and their indices.
    topk(x: &Tensor, k: usize, dim: isize = -1; largest: bool = true) -> (Tensor, Tensor);
    /// Where `values` would go in this sorted tensor.
    searchsorted(x: &Tensor, values: &Tensor; right: bool = false) -> Tensor;
    bucketize(x: &Tensor, boundaries: &Tensor; right: bool = false) -> Tensor;

    // Shapes

    contiguous(x: &Tensor) -> Tensor;
    reshape, expand, repeat(x: &Tensor, shape: &[i64]) -> Tensor;
    permute, flip(x: &Tensor, dims: &[i64]) -> Tensor;
    flatten(x: &Tensor, start_dim: isize = 0, end_dim: isize = -1) -> Tensor;
    unflatten(x: &Tensor, dim: isize, sizes: &[i64]) -> Tensor;
    transpose(x: &Tensor, dim0: isize = -2, dim1: isize = -1) -> Tensor;
    movedim(x: &Tensor, source: &[i64], destination: &[i64]) -> Tensor;
    squeeze(x: &Tensor, dim: &[i64] = []) -> Tensor;
    unsqueeze(x: &Tensor, dim: isize) -> Tensor;
    narrow(x: &Tensor, dim: isize, start: isize, length: usize) -> Tensor;
    select(x: &Tensor, dim: isize, index: isize) -> Tensor;
    /// Python's `start:end:step` along one dimension.
    slice(x: &Tensor, dim: isize = 0, start: i64 = 0, end: Option<i64>, step: usize = 1) -> Tensor =
        x.slice(dim, start, end.unwrap_or(i64::MAX), step);
    /// Python's `x[...]`. So `x.index([0, [1, 3], "...", null])` is `x[0, 1:3, ..., None]`.
    index(x: &Tensor, indices: Vec<Index>) -> Tensor = x.i(indices);
    /// A copy in which `source` takes the place of what lies from `start` on.
    slice_scatter(x: &Tensor, source: &Tensor, dim: isize, start: usize) -> Tensor;
    /// The same from a position that a 0-d tensor holds, such as a scalar of a compiled function.
    slice_scatter_at(x: &Tensor, source: &Tensor, dim: isize, start: &Tensor) -> Tensor;
    cat, stack(tensors: &[Tensor], dim: isize = 0) -> Tensor;
    split(x: &Tensor, size: usize, dim: isize = 0) -> Vec<Tensor>;
    split_with_sizes(x: &Tensor, sizes: Vec<usize>, dim: isize = 0) -> Vec<Tensor> =
        x.split_with_sizes(&sizes, dim);
    chunk(x: &Tensor, chunks: usize, dim: isize = 0) -> Vec<Tensor>;
    unbind(x: &Tensor, dim: isize = 0) -> Vec<Tensor>;
    repeat_interleave(x: &Tensor, repeats: usize, dim: Option<isize>) -> Tensor;
    /// `repeatInterleave` with a count for each element.
    repeat_interleave_by(x: &Tensor, repeats: &Tensor, dim: Option<isize>) -> Later<Tensor> =
        later!(x, repeats => x.repeat_interleave_by(&repeats, dim).await);
    roll(x: &Tensor, shifts: &[i64], dims: &[i64] = []) -> Tensor;
    tril, triu(x: &Tensor, diagonal: i32 = 0) -> Tensor;
    diagonal(x: &Tensor, offset: isize = 0, dim1: isize = 0, dim2: isize = 1) -> Tensor;
    unfold(x: &Tensor, dim: isize, size: usize, step: usize) -> Tensor;
    pixel_shuffle(x: &Tensor, upscale_factor: usize) -> Tensor;
    pad(x: &Tensor, pad: &[i64]; mode: PadMode = "constant", value: f64 = 0) -> Tensor =
        x.pad(pad, if let PadMode::Constant(_) = mode { PadMode::Constant(value) } else { mode });

    // Indices

    gather, index_select(x: &Tensor, dim: isize, index: &Tensor) -> Tensor;
    take_along_dim(x: &Tensor, indices: &Tensor, dim: Option<isize>) -> Tensor;
    /// The rows of `weight` that these indices name.
    embedding(x: &Tensor, weight: &Tensor) -> Tensor;
    one_hot(x: &Tensor, num_classes: usize) -> Tensor;
    scatter(x: &Tensor, dim: isize, index: &Tensor, src: Operand) -> Tensor;
    scatter_add, index_add(x: &Tensor, dim: isize, index: &Tensor, src: &Tensor) -> Tensor;
    scatter_reduce(
        x: &Tensor, dim: isize, index: &Tensor, src: &Tensor, reduce: ScatterReduce;
        include_self: bool = true
    ) -> Tensor;
    nonzero(x: &Tensor) -> Later<Tensor> = later!(x => x.nonzero().await);
    masked_select(x: &Tensor, mask: &Tensor) -> Later<Tensor> =
        later!(x, mask => x.masked_select(&mask).await);
    /// The sorted values, each element's place among them, and how often each occurs.
    unique(x: &Tensor) -> Later<(Tensor, Tensor, Tensor)> =
        later!(x => x.unique().await.map(|it| (it.values, it.inverse, it.counts)));
    bincount(x: &Tensor; weights: Option<&Tensor>, minlength: usize = 0) -> Later<Tensor> = {
        let weights = weights.cloned();
        later!(x => x.bincount(weights.as_ref(), minlength).await)
    };

    // Products and layers

    matmul, outer(x: &Tensor, other: &Tensor) -> Tensor;
    linear(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor;
    einsum(equation: String, operands: &[Tensor]) -> Tensor =
        Tensor::einsum(&equation, &operands.iter().collect::<Vec<_>>());
    cdist(x: &Tensor, other: &Tensor; p: f64 = 2) -> Tensor;
    normalize(x: &Tensor; p: f64 = 2, dim: isize = 1, eps: f64 = 1e-12) -> Tensor;
    cosine_similarity(x: &Tensor, other: &Tensor; dim: isize = 1, eps: f64 = 1e-8) -> Tensor;
    layer_norm(
        x: &Tensor, normalized_shape: &[i64];
        weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f32 = 1e-5
    ) -> Tensor;
    rms_norm(x: &Tensor, normalized_shape: &[i64]; weight: Option<&Tensor>, eps: Option<f32>) -> Tensor =
        x.rms_norm(normalized_shape, weight, eps.unwrap_or(if x.dtype() == DType::F64 { f64::EPSILON as f32 } else { f32::EPSILON }));
    group_norm(
        x: &Tensor, num_groups: usize; weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f32 = 1e-5
    ) -> Tensor;
    /// Batch normalisation as in evaluation.
    batch_norm(
        x: &Tensor, running_mean: &Tensor, running_var: &Tensor;
        weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f32 = 1e-5
    ) -> Tensor = {
        let stats = RunningStats { mean: running_mean.clone(), var: running_var.clone() };
        x.batch_norm(&stats, weight, bias, eps)
    };
    /// Batch normalisation as in training, with the batch's mean and unbiased variance.
    batch_norm_train(
        x: &Tensor; weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f32 = 1e-5
    ) -> (Tensor, Tensor, Tensor) =
        x.batch_norm_train(weight, bias, eps).map(|(result, it)| (result, it.mean, it.var));
    conv1d, conv2d, conv3d(
        x: &Tensor, weight: &Tensor, bias: Option<&Tensor>;
        stride: &[i64] = 1, padding: Padding = 0, dilation: &[i64] = 1, groups: usize = 1
    ) -> Tensor => |conv| conv(x, weight, bias, &convolution(stride, padding, dilation, groups));
    conv_transpose1d, conv_transpose2d, conv_transpose3d(
        x: &Tensor, weight: &Tensor, bias: Option<&Tensor>;
        stride: &[i64] = 1, padding: &[i64] = 0, output_padding: &[i64] = 0, dilation: &[i64] = 1,
        groups: usize = 1
    ) -> Tensor => |conv| {
        let options = convolution(stride, Padding(Some(padding)), dilation, groups);
        conv(x, weight, bias, &options.output_padding(output_padding))
    };
    max_pool1d, max_pool2d, max_pool3d(
        x: &Tensor, kernel_size: &[i64];
        stride: Option<&[i64]>, padding: &[i64] = 0, dilation: &[i64] = 1, ceil_mode: bool = false
    ) -> Tensor => |pool| pool(x, &pooling(kernel_size, stride, padding, ceil_mode).dilation(dilation));
    /// The largest element of each window, and its index.
    max_pool1d_with_indices, max_pool2d_with_indices, max_pool3d_with_indices(
        x: &Tensor, kernel_size: &[i64];
        stride: Option<&[i64]>, padding: &[i64] = 0, dilation: &[i64] = 1, ceil_mode: bool = false
    ) -> (Tensor, Tensor) =>
        |pool| pool(x, &pooling(kernel_size, stride, padding, ceil_mode).dilation(dilation));
    avg_pool1d, avg_pool2d, avg_pool3d(
        x: &Tensor, kernel_size: &[i64];
        stride: Option<&[i64]>, padding: &[i64] = 0, ceil_mode: bool = false,
        count_include_pad: bool = true, divisor_override: Option<i32>
    ) -> Tensor => |pool| {
        let options = pooling(kernel_size, stride, padding, ceil_mode);
        let options = divisor_override.into_iter().fold(options, PoolOptions::divisor_override);
        pool(x, &options.count_include_pad(count_include_pad))
    };
    /// A size of -1 keeps the input's.
    adaptive_avg_pool2d(x: &Tensor, output_size: &[i64]) -> Tensor;
    /// Resizes the dimensions after the first two, to `size` or by `scaleFactor`.
    interpolate(
        x: &Tensor;
        size: Option<&[i64]>, scale_factor: &[f64] = [], mode: Interpolation = "nearest", align_corners: bool = false,
        antialias: bool = false
    ) -> Tensor = {
        let resize = size.map_or_else(|| Resize::by(scale_factor), Resize::to);
        let resize = if antialias { resize.antialias() } else { resize };
        x.interpolate(&resize, aligning(mode, align_corners))
    };
    /// In a bool mask, true means attend. With `isCausal` the first query stands at `position`, and with
    /// `causalAt` at what that 0-d tensor holds.
    scaled_dot_product_attention(
        query: &Tensor, key: &Tensor, value: &Tensor;
        attn_mask: Option<&Tensor>, dropout_p: f64 = 0, is_causal: bool = false,
        position: usize = 0, causal_at: Option<&Tensor>, window: Option<usize>, scale: Option<f32>,
        soft_cap: Option<f32>, sinks: Option<&Tensor>
    ) -> Tensor = {
        let options = if is_causal { AttentionOptions::causal_from(position) } else { Default::default() };
        let options = causal_at.map_or(options, AttentionOptions::causal_at);
        let options = attn_mask.into_iter().fold(options, AttentionOptions::mask);
        let options = scale.into_iter().fold(options, AttentionOptions::scale);
        let options = sinks.into_iter().fold(options.soft_cap(soft_cap), AttentionOptions::sinks);
        query.scaled_dot_product_attention(key, value, &options.window(window).dropout(dropout_p))
    };
    /// Rotary position embedding, which pairs the two halves of the last dimension.
    rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor;

    // Losses

    mse_loss, l1_loss(x: &Tensor, target: &Tensor; reduction: Reduction = "mean") -> Tensor;
    smooth_l1_loss(x: &Tensor, target: &Tensor; beta: f64 = 1, reduction: Reduction = "mean") -> Tensor;
    huber_loss(x: &Tensor, target: &Tensor; delta: f64 = 1, reduction: Reduction = "mean") -> Tensor;
    kl_div(x: &Tensor, target: &Tensor; log_target: bool = false, reduction: Reduction = "mean") -> Tensor;
    binary_cross_entropy_with_logits(
        x: &Tensor, target: &Tensor;
        weight: Option<&Tensor>, pos_weight: Option<&Tensor>, reduction: Reduction = "mean"
    ) -> Tensor;
    cross_entropy(
        x: &Tensor, target: &Tensor;
        weight: Option<&Tensor>, ignore_index: i32 = -100, label_smoothing: f64 = 0,
        reduction: Reduction = "mean"
    ) -> Tensor = {
        let options = classes(weight, ignore_index, reduction).label_smoothing(label_smoothing);
        x.cross_entropy_with(target, &options)
    };
    nll_loss(
        x: &Tensor, target: &Tensor;
        weight: Option<&Tensor>, ignore_index: i32 = -100, reduction: Reduction = "mean"
    ) -> Tensor = x.nll_loss(target, &classes(weight, ignore_index, reduction));

    // Autograd and evaluation

    /// The same data as a new leaf, which gathers gradients.
    with_grad(x: &Tensor) -> Tensor;
    /// The same data, through which no gradient flows back.
    detach(x: &Tensor) -> Tensor = Ok(x.detach());
    /// Another handle to the same tensor, which is disposed of on its own. It copies nothing.
    clone(x: &Tensor) -> Tensor = Ok(x.clone());
    /// Adds the gradient of this number to that of every leaf behind it. A tensor with more
    /// elements needs a `gradient` to weigh them.
    backward(
        x: &Tensor;
        gradient: Option<&Tensor>, retain_graph: bool = false, create_graph: bool = false
    ) -> () = {
        let (outputs, weights) = (std::slice::from_ref(x), gradient.map(std::slice::from_ref));
        backward_pass(outputs, weights, retain_graph, create_graph)?.accumulate()
    };
    /// The sum of the gradients that reached this leaf, if any did.
    grad(x: &Tensor) -> Option<Tensor> = Ok(x.grad());
    /// Replaces a leaf's gradient, or clears it.
    set_grad(x: &Tensor, grad: Option<&Tensor>) -> ();
    /// The gradients of `outputs` with respect to `inputs`. It changes no leaf's own gradient.
    grad(
        outputs: &[Tensor], inputs: &[Tensor];
        grad_outputs: Option<&[Tensor]>, retain_graph: bool = false, create_graph: bool = false
    ) -> Vec<Tensor> = {
        let pass = backward_pass(outputs, grad_outputs, retain_graph, create_graph)?;
        pass.grad(&inputs.iter().collect::<Vec<_>>())
    };
    /// Runs the work behind it without reading it, after which it lets go of its inputs.
    eval(x: &Tensor) -> Later<()> = later!(x => x.eval().await);
    /// Evaluates it, and keeps its data on the device until it is disposed of or unpinned.
    pin(x: &Tensor) -> Later<()> = later!(x => x.pin().await);
    /// Lets the pager move it again.
    unpin(x: &Tensor) -> () = {
        x.unpin();
        Ok(())
    };
    /// Runs the work behind these tensors as one program, without reading them.
    evaluate(tensors: &[Tensor]) -> Later<()> = {
        let tensors = tensors.to_vec();
        later!(=> eval(&tensors.iter().collect::<Vec<_>>()).await)
    };
}
