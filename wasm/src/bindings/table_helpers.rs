// What the bodies in `table.rs` call. The bindings of JS and of Python both include it.

/// The sizes, or `None` for "same".
pub(crate) struct Padding<'a>(pub Option<&'a [i64]>);

#[derive(Clone, Copy)]
enum Rounding {
    None,
    Trunc,
    Floor,
}

#[derive(Clone, Copy)]
enum Approximation {
    None,
    Tanh,
}

const LINEAR: Interpolation = Interpolation::Linear { align_corners: false };

fn aligning(mode: Interpolation, align_corners: bool) -> Interpolation {
    match mode {
        Interpolation::Linear { .. } => Interpolation::Linear { align_corners },
        Interpolation::Cubic { .. } => Interpolation::Cubic { align_corners },
        other => other,
    }
}

/// Without a dimension, the position among all elements.
fn position(
    find: fn(&Tensor, isize, bool) -> Result<Tensor>,
    x: &Tensor,
    dim: Option<isize>,
    keepdim: bool,
) -> Result<Tensor> {
    let Some(dim) = dim else {
        let shape = vec![1i64; if keepdim { x.ndim() } else { 0 }];
        return find(&x.flatten(0, -1)?, 0, false)?.reshape(&shape[..]);
    };
    find(x, dim, keepdim)
}

fn convolution(
    stride: &[i64],
    padding: Padding<'_>,
    dilation: &[i64],
    groups: usize,
) -> ConvOptions {
    let options = ConvOptions::default().stride(stride).dilation(dilation).groups(groups);
    match padding {
        Padding(Some(sizes)) => options.padding(sizes),
        Padding(None) => options.same_padding(),
    }
}

fn pooling(
    kernel: &[i64],
    stride: Option<&[i64]>,
    padding: &[i64],
    ceil_mode: bool,
) -> PoolOptions {
    let stride = stride.filter(|sizes| !sizes.is_empty()).unwrap_or(kernel);
    PoolOptions::new(kernel).stride(stride).padding(padding).ceil_mode(ceil_mode)
}

fn classes(weight: Option<&Tensor>, ignore_index: i32, reduction: Reduction) -> ClassOptions {
    let options = ClassOptions::default().ignore_index(ignore_index).reduction(reduction);
    weight.into_iter().fold(options, ClassOptions::weight)
}

fn backward_pass(
    outputs: &[Tensor],
    weights: Option<&[Tensor]>,
    retain_graph: bool,
    create_graph: bool,
) -> Result<Backward> {
    let pass = match (outputs, weights) {
        ([output], None) => Backward::of(output)?,
        (_, Some(weights)) if weights.len() == outputs.len() => {
            Backward::weighted(&outputs.iter().zip(weights).collect::<Vec<_>>())?
        }
        _ => {
            return Err(coracle::Error::invalid(
                "grad",
                "it needs one gradient for each output",
            ));
        }
    };
    let pass = if retain_graph { pass.retain_graph() } else { pass };
    Ok(if create_graph { pass.create_graph() } else { pass })
}
