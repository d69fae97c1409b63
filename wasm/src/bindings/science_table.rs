// The ops of `coracle/science`, in the form of `table.rs`.

words! {
    BagMode { "mean" => BagMode::Mean, "sum" => BagMode::Sum, "max" => BagMode::Max, }
    Indexing { "ij" => Indexing::Ij, "xy" => Indexing::Xy, }
    QuantileMethod {
        "linear" => QuantileMethod::Linear, "lower" => QuantileMethod::Lower, "higher" => QuantileMethod::Higher,
        "midpoint" => QuantileMethod::Midpoint, "nearest" => QuantileMethod::Nearest,
    }
    SampleMode { "bilinear" => SampleMode::Linear, "nearest" => SampleMode::Nearest, "bicubic" => SampleMode::Cubic, }
    SamplePadding {
        "zeros" => SamplePadding::Zeros, "border" => SamplePadding::Border, "reflection" => SamplePadding::Reflection,
    }
    Norm { "backward" => Norm::Backward, "forward" => Norm::Forward, "ortho" => Norm::Ortho, }
    QrMode { "reduced" => QrMode::Reduced, "complete" => QrMode::Complete, }
}

ops! {
    const MORE_ROWS;

    // Everyday names
    t, adjoint, rand_like, randn_like(x: &Tensor) -> Tensor;
    randint_like(x: &Tensor, low: i32, high: i32) -> Tensor;
    /// Over all elements.
    max, min, norm(x: &Tensor) -> Tensor;
    view(x: &Tensor, shape: &[i64]) -> Tensor;
    allclose(x: &Tensor, other: &Tensor; rtol: f64 = 1e-5, atol: f64 = 1e-8, equal_nan: bool = false) -> Later<bool> =
        later!(x, other => x.allclose(&other, rtol, atol, equal_nan).await);
    /// The values as PyTorch prints them. Of a large tensor it reads only the edges.
    to_text(x: &Tensor) -> Later<String> = later!(x => x.to_text().await);

    // Complex numbers
    complex(real: &Tensor, imag: &Tensor) -> Tensor;
    polar(abs: &Tensor, angle: &Tensor) -> Tensor;
    real, imag, conj, angle, view_as_real, view_as_complex(x: &Tensor) -> Tensor;

    // Elementwise
    lgamma, digamma, erfinv, sinc(x: &Tensor) -> Tensor;
    xlogy, copysign(x: &Tensor, other: Operand) -> Tensor;
    logit(x: &Tensor; eps: Option<f64>) -> Tensor;

    // Products
    dot, mv, mm, bmm, kron(x: &Tensor, other: &Tensor) -> Tensor;
    addmm, baddbmm(x: &Tensor, left: &Tensor, right: &Tensor; beta: f64 = 1, alpha: f64 = 1) -> Tensor;
    tensordot(x: &Tensor, other: &Tensor, dims: &[i64], other_dims: &[i64]) -> Tensor;
    cross(x: &Tensor, other: &Tensor, dim: isize = -1) -> Tensor;

    // Shapes and indices
    trace(x: &Tensor) -> Tensor;
    diag(x: &Tensor, diagonal: isize = 0) -> Tensor;
    diag_embed(x: &Tensor, offset: isize = 0, dim1: isize = -2, dim2: isize = -1) -> Tensor;
    tile(x: &Tensor, dims: &[i64]) -> Tensor;
    meshgrid(tensors: &[Tensor]; indexing: Indexing = "ij") -> Vec<Tensor>;
    rot90(x: &Tensor, k: i64 = 1, dims: &[i64] = [0, 1]) -> Tensor;
    diff(x: &Tensor; n: usize = 1, dim: isize = -1, prepend: Option<&Tensor>, append: Option<&Tensor>) -> Tensor;
    pixel_unshuffle(x: &Tensor, downscale_factor: usize) -> Tensor;
    index_put(x: &Tensor, indices: &[Tensor], values: &Tensor; accumulate: bool = false) -> Tensor =
        x.index_put(&indices.iter().collect::<Vec<_>>(), values, accumulate);
    index_fill(x: &Tensor, dim: isize, index: &Tensor, value: Operand) -> Tensor;
    masked_scatter(x: &Tensor, mask: &Tensor, source: &Tensor) -> Tensor;

    // Statistics
    /// The values and their indices.
    kthvalue(x: &Tensor, k: usize, dim: isize = -1; keepdim: bool = false) -> (Tensor, Tensor);
    /// The values and their indices.
    median(x: &Tensor, dim: isize = -1; keepdim: bool = false) -> (Tensor, Tensor);
    quantile(
        x: &Tensor, q: Operand, dim: Option<isize>; keepdim: bool = false, interpolation: QuantileMethod = "linear"
    ) -> Tensor;
    histc(x: &Tensor; bins: usize = 100, min: f64 = 0, max: f64 = 0) -> Tensor;
    isin(x: &Tensor, test_elements: &Tensor) -> Tensor;
    /// The values and their indices.
    cummax, cummin(x: &Tensor, dim: isize) -> (Tensor, Tensor);
    logcumsumexp(x: &Tensor, dim: isize) -> Tensor;
    nansum, nanmean(x: &Tensor, dim: &[i64] = []; keepdim: bool = false) -> Tensor;
    cov(x: &Tensor; correction: f64 = 1, fweights: Option<&Tensor>, aweights: Option<&Tensor>) -> Tensor;
    corrcoef(x: &Tensor) -> Tensor;

    // Layers and losses
    grid_sample(
        x: &Tensor, grid: &Tensor;
        mode: SampleMode = "bilinear", padding_mode: SamplePadding = "zeros", align_corners: bool = false
    ) -> Tensor =
        x.grid_sample(grid, SampleOptions::default().mode(mode).padding(padding_mode).align_corners(align_corners));
    affine_grid(x: &Tensor, size: &[i64]; align_corners: bool = false) -> Tensor;
    /// PyTorch's `nn.functional.unfold`.
    im2col(x: &Tensor, kernel_size: &[i64]; stride: &[i64] = 1, padding: &[i64] = 0, dilation: &[i64] = 1) -> Tensor =
        x.im2col(kernel_size, &convolution(stride, Padding(Some(padding)), dilation, 1));
    fold(
        x: &Tensor, output_size: &[i64], kernel_size: &[i64];
        stride: &[i64] = 1, padding: &[i64] = 0, dilation: &[i64] = 1
    ) -> Tensor = x.fold(output_size, kernel_size, &convolution(stride, Padding(Some(padding)), dilation, 1));
    /// A size of -1 keeps the input's.
    adaptive_max_pool2d(x: &Tensor, output_size: &[i64]) -> Tensor;
    /// The largest element of each window, and its index.
    adaptive_max_pool2d_with_indices(x: &Tensor, output_size: &[i64]) -> (Tensor, Tensor);
    instance_norm(x: &Tensor; weight: Option<&Tensor>, bias: Option<&Tensor>, eps: f32 = 1e-5) -> Tensor;
    /// Combines the rows of `weight` that each bag of these indices names.
    embedding_bag(
        x: &Tensor, weight: &Tensor;
        offsets: Option<&Tensor>, mode: BagMode = "mean", per_sample_weights: Option<&Tensor>,
        include_last_offset: bool = false, padding_idx: Option<i64>
    ) -> Tensor = {
        let options = BagOptions::default().mode(mode).include_last_offset(include_last_offset);
        let options = offsets.into_iter().fold(options, BagOptions::offsets);
        let options = per_sample_weights.into_iter().fold(options, BagOptions::per_sample_weights);
        x.embedding_bag(weight, &padding_idx.into_iter().fold(options, BagOptions::padding_idx))
    };
    binary_cross_entropy(x: &Tensor, target: &Tensor; weight: Option<&Tensor>, reduction: Reduction = "mean") -> Tensor;
    ctc_loss(
        x: &Tensor, targets: &Tensor, input_lengths: &Tensor, target_lengths: &Tensor;
        blank: usize = 0, reduction: Reduction = "mean", zero_infinity: bool = false
    ) -> Tensor = {
        let options = CtcOptions::default().blank(blank).reduction(reduction).zero_infinity(zero_infinity);
        x.ctc_loss(targets, input_lengths, target_lengths, options)
    };
}

ops! {
    const LINALG_ROWS;

    /// The lower factor.
    cholesky(a: &Tensor) -> Tensor = linalg::cholesky(a);
    /// Solves with the factor that `cholesky` gave.
    cholesky_solve(b: &Tensor, lower: &Tensor) -> Tensor = linalg::cholesky_solve(b, lower);
    /// P, L and U, whose product is the matrix.
    lu(a: &Tensor) -> (Tensor, Tensor, Tensor) = linalg::lu(a);
    solve(a: &Tensor, b: &Tensor) -> Tensor = linalg::solve(a, b);
    solve_triangular(a: &Tensor, b: &Tensor; upper: bool = false, unitriangular: bool = false) -> Tensor = {
        let triangles = [[Triangle::Lower, Triangle::Upper], [Triangle::UnitLower, Triangle::UnitUpper]];
        linalg::solve_triangular(a, b, triangles[usize::from(unitriangular)][usize::from(upper)])
    };
    inv(a: &Tensor) -> Tensor = linalg::inv(a);
    det(a: &Tensor) -> Tensor = linalg::det(a);
    /// The sign, and the logarithm of the size.
    slogdet(a: &Tensor) -> (Tensor, Tensor) = linalg::slogdet(a);
    qr(a: &Tensor; mode: QrMode = "reduced") -> (Tensor, Tensor) = linalg::qr(a, mode);
    /// U, S and Vh.
    svd(a: &Tensor; full_matrices: bool = true) -> (Tensor, Tensor, Tensor) = linalg::svd(a, full_matrices);
    svdvals(a: &Tensor) -> Tensor = linalg::svdvals(a);
    /// The eigenvalues in rising order, and their vectors as columns. It reads one triangle.
    eigh(a: &Tensor; upper: bool = false) -> (Tensor, Tensor) =
        linalg::eigh(a, if upper { Triangle::Upper } else { Triangle::Lower });
    eigvalsh(a: &Tensor; upper: bool = false) -> Tensor =
        linalg::eigvalsh(a, if upper { Triangle::Upper } else { Triangle::Lower });
    pinv(a: &Tensor; atol: f64 = 0, rtol: Option<f64>) -> Tensor = linalg::pinv(a, cutoff(atol, rtol));
    /// The shortest of the solutions with the least squared error.
    lstsq(a: &Tensor, b: &Tensor; atol: f64 = 0, rtol: Option<f64>) -> Tensor = linalg::lstsq(a, b, cutoff(atol, rtol));
    matrix_rank(a: &Tensor; atol: f64 = 0, rtol: Option<f64>) -> Tensor = linalg::matrix_rank(a, cutoff(atol, rtol));
    matrix_norm(a: &Tensor, ord: MatrixNorm = "fro") -> Tensor = linalg::matrix_norm(a, ord);
    matrix_exp(a: &Tensor) -> Tensor = linalg::matrix_exp(a);
    matrix_power(a: &Tensor, n: i64) -> Tensor = linalg::matrix_power(a, n);
}

ops! {
    const FFT_ROWS;

    fft(input: &Tensor; n: Option<usize>, dim: isize = -1, norm: Norm = "backward") -> Tensor =
        fft::fft(input, n, dim, norm);
    ifft(input: &Tensor; n: Option<usize>, dim: isize = -1, norm: Norm = "backward") -> Tensor =
        fft::ifft(input, n, dim, norm);
    rfft(input: &Tensor; n: Option<usize>, dim: isize = -1, norm: Norm = "backward") -> Tensor =
        fft::rfft(input, n, dim, norm);
    irfft(input: &Tensor; n: Option<usize>, dim: isize = -1, norm: Norm = "backward") -> Tensor =
        fft::irfft(input, n, dim, norm);
    fft2(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::fft2(input, s, dim, norm);
    ifft2(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::ifft2(input, s, dim, norm);
    rfft2(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::rfft2(input, s, dim, norm);
    irfft2(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::irfft2(input, s, dim, norm);
    fftn(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::fftn(input, s, dim, norm);
    ifftn(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::ifftn(input, s, dim, norm);
    rfftn(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::rfftn(input, s, dim, norm);
    irfftn(input: &Tensor; s: &[i64] = [], dim: &[i64] = [], norm: Norm = "backward") -> Tensor =
        fft::irfftn(input, s, dim, norm);
    fftshift(input: &Tensor, dim: &[i64] = []) -> Tensor = fft::fftshift(input, dim);
    ifftshift(input: &Tensor, dim: &[i64] = []) -> Tensor = fft::ifftshift(input, dim);
    fftfreq(n: usize, d: f64 = 1; device: &Device) -> Tensor = fft::fftfreq(n, d, device);
    rfftfreq(n: usize, d: f64 = 1; device: &Device) -> Tensor = fft::rfftfreq(n, d, device);
    hann_window(length: usize; periodic: bool = true, device: &Device) -> Tensor =
        fft::hann_window(length, periodic, device);
    hamming_window(length: usize; periodic: bool = true, device: &Device) -> Tensor =
        fft::hamming_window(length, periodic, device);
    stft(
        input: &Tensor, n_fft: usize;
        hop_length: Option<usize>, window: Option<&Tensor>, center: bool = true, pad_mode: PadMode = "reflect",
        normalized: bool = false, onesided: Option<bool>
    ) -> Tensor = {
        let options = short_time(n_fft, hop_length, window, onesided).center(center).normalized(normalized);
        fft::stft(input, &options.pad_mode(pad_mode))
    };
    istft(
        input: &Tensor, n_fft: usize;
        hop_length: Option<usize>, window: Option<&Tensor>, center: bool = true, normalized: bool = false,
        onesided: Option<bool>, length: Option<usize>
    ) -> Tensor = {
        let options = short_time(n_fft, hop_length, window, onesided).center(center).normalized(normalized);
        fft::istft(input, &options, length)
    };
}
