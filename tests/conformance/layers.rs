//! The ops of `torch.nn.functional`.

use coracle::{
    AttentionOptions, ClassOptions, ConvOptions, Interpolation, PoolOptions, Reduction, Resize,
    RunningStats, Tensor,
};
use coracle_tests::harness::Outcome;

use crate::arguments::Arguments;

pub fn attention(args: &Arguments<'_>) -> Outcome<Tensor> {
    // Heads are grouped whenever their numbers differ.
    args.flag("enable_gqa", false)?;
    let mut options = if args.flag("is_causal", false)? {
        AttentionOptions::causal()
    } else {
        AttentionOptions::default()
    };
    if let Some(mask) = args.optional("attn_mask")? {
        options = options.mask(mask);
    }
    if let Some(scale) = args.maybe_float("scale")? {
        options = options.scale(scale as f32);
    }
    let (key, value, options) = (
        args.tensor("key")?,
        args.tensor("value")?,
        options.dropout(args.float("dropout_p", 0.0)?),
    );
    Ok(args.tensor("query")?.scaled_dot_product_attention(key, value, &options)?)
}

fn pool_options(args: &Arguments<'_>) -> Outcome<PoolOptions> {
    let kernel = args.ints("kernel_size")?;
    let options = PoolOptions::new(&kernel).stride(args.ints_or("stride", &kernel)?);
    Ok(options.padding(args.ints_or("padding", &[0])?).ceil_mode(args.flag("ceil_mode", false)?))
}

pub fn max_pool(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Vec<Tensor>> {
    let options = pool_options(args)?.dilation(args.ints_or("dilation", &[1])?);
    let (values, indices) = match op {
        "max_pool1d" => x.max_pool1d_with_indices(&options),
        "max_pool2d" => x.max_pool2d_with_indices(&options),
        _ => x.max_pool3d_with_indices(&options),
    }?;
    Ok([values].into_iter().chain(args.flag("return_indices", false)?.then_some(indices)).collect())
}

fn average_options(args: &Arguments<'_>) -> Outcome<PoolOptions> {
    let options = pool_options(args)?.count_include_pad(args.flag("count_include_pad", true)?);
    Ok(args.maybe_int("divisor_override")?.into_iter().fold(options, PoolOptions::divisor_override))
}

pub fn conv_options(args: &Arguments<'_>) -> Outcome<ConvOptions> {
    let options = ConvOptions::default()
        .stride(args.ints_or("stride", &[1])?)
        .dilation(args.ints_or("dilation", &[1])?)
        .output_padding(args.ints_or("output_padding", &[0])?)
        .groups(args.int("groups", 1)?);
    Ok(match args.value("padding").and_then(|it| it.as_str()) {
        Some("same") => options.same_padding(),
        Some("valid") => options,
        _ => options.padding(args.ints_or("padding", &[0])?),
    })
}

fn interpolate(x: &Tensor, args: &Arguments<'_>) -> Outcome<Tensor> {
    let align_corners = args.flag("align_corners", false)?;
    let (linear, cubic) =
        (Interpolation::Linear { align_corners }, Interpolation::Cubic { align_corners });
    let modes = [
        ("nearest", Interpolation::Nearest),
        ("nearest-exact", Interpolation::NearestExact),
        ("area", Interpolation::Area),
        ("linear", linear),
        ("bilinear", linear),
        ("trilinear", linear),
        ("bicubic", cubic),
    ];
    let factors: Vec<f64> = match args.value("scale_factor") {
        Some(list) if list.is_array() => serde_json::from_value(list.clone())?,
        _ => args.maybe_float("scale_factor")?.into_iter().collect(),
    };
    let scaled = x
        .shape()
        .iter()
        .skip(2)
        .zip(factors.iter().cycle())
        .map(|(&size, by)| (size as f64 * by) as usize);
    let resize = match (args.ints("size")?, args.flag("recompute_scale_factor", false)?) {
        (size, _) if !size.is_empty() => Resize::to(size),
        (_, true) => Resize::to(scaled.collect::<Vec<_>>()),
        (_, false) => Resize::by(&factors),
    };
    let resize = if args.flag("antialias", false)? { resize.antialias() } else { resize };
    Ok(x.interpolate(&resize, args.choice("mode", &modes)?)?)
}

fn batch_norm(x: &Tensor, args: &Arguments<'_>) -> Outcome<Tensor> {
    // The momentum affects only the running statistics, which are no output.
    args.float("momentum", 0.1)?;
    let (weight, bias, eps) =
        (args.optional("weight")?, args.optional("bias")?, args.float("eps", 1e-5)? as f32);
    let stats = args.optional("running_mean")?.cloned().zip(args.optional("running_var")?.cloned());
    if args.flag("training", false)? {
        return Ok(x.batch_norm_train(weight, bias, eps)?.0);
    }
    let (mean, var) = stats.ok_or("evaluation needs running statistics")?;
    Ok(x.batch_norm(&RunningStats { mean, var }, weight, bias, eps)?)
}

pub fn layer(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let (weight, bias) = (|| args.optional("weight"), || args.optional("bias"));
    let eps = |default| args.float("eps", default).map(|it| it as f32);
    let convolve =
        |method: fn(&Tensor, &Tensor, Option<&Tensor>, &ConvOptions) -> coracle::Result<Tensor>| {
            Outcome::Ok(method(x, args.tensor("weight")?, bias()?, &conv_options(args)?))
        };
    Ok(Some(match op {
        "linear" => x.linear(args.tensor("weight")?, bias()?),
        "leaky_relu" => x.leaky_relu(args.float("negative_slope", 0.01)?),
        "elu" => x.elu(args.float("alpha", 1.0)?),
        "gelu" if args.choice("approximate", &[("none", false), ("tanh", true)])? => x.gelu_tanh(),
        "gelu" => x.gelu(),
        "softplus" => x.softplus(args.float("beta", 1.0)?, args.float("threshold", 20.0)?),
        "hardtanh" => x.hardtanh(args.float("min_val", -1.0)?, args.float("max_val", 1.0)?),
        "prelu" => x.prelu(args.tensor("weight")?),
        "glu" => x.glu(args.int("dim", -1)?),
        "softmax" => x.softmax(args.int("dim", None)?),
        "log_softmax" => x.log_softmax(args.int("dim", None)?),
        "layer_norm" => {
            x.layer_norm(args.ints("normalized_shape")?, weight()?, bias()?, eps(1e-5)?)
        }
        "rms_norm" => {
            x.rms_norm(args.ints("normalized_shape")?, weight()?, eps(f32::EPSILON.into())?)
        }
        "group_norm" => x.group_norm(args.int("num_groups", None)?, weight()?, bias()?, eps(1e-5)?),
        "batch_norm" => Ok(batch_norm(x, args)?),
        "conv1d" => convolve(Tensor::conv1d)?,
        "conv2d" => convolve(Tensor::conv2d)?,
        "conv3d" => convolve(Tensor::conv3d)?,
        "conv_transpose1d" => convolve(Tensor::conv_transpose1d)?,
        "conv_transpose2d" => convolve(Tensor::conv_transpose2d)?,
        "conv_transpose3d" => convolve(Tensor::conv_transpose3d)?,
        "avg_pool1d" => x.avg_pool1d(&average_options(args)?),
        "avg_pool2d" => x.avg_pool2d(&average_options(args)?),
        "adaptive_avg_pool2d" => x.adaptive_avg_pool2d(args.ints("output_size")?),
        "interpolate" => Ok(interpolate(x, args)?),
        "normalize" => {
            x.normalize(args.float("p", 2.0)?, args.int("dim", 1)?, args.float("eps", 1e-12)?)
        }
        "cosine_similarity" => x.cosine_similarity(
            args.tensor("other")?,
            args.int("dim", 1)?,
            args.float("eps", 1e-8)?,
        ),
        _ => return Ok(None),
    }?))
}

pub fn reduction(args: &Arguments<'_>) -> Outcome<Reduction> {
    let words = [
        ("mean", Reduction::Mean),
        ("sum", Reduction::Sum),
        ("none", Reduction::None),
        ("batchmean", Reduction::BatchMean),
    ];
    args.choice("reduction", &words)
}

pub fn loss(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let (target, reduction) = (|| args.tensor("target"), || reduction(args));
    let class_options = || {
        let options = ClassOptions::default()
            .reduction(reduction()?)
            .ignore_index(args.int("ignore_index", -100)?);
        Outcome::Ok(args.optional("weight")?.into_iter().fold(options, ClassOptions::weight))
    };
    Ok(Some(match op {
        "cross_entropy" => x.cross_entropy_with(
            target()?,
            &class_options()?.label_smoothing(args.float("label_smoothing", 0.0)?),
        ),
        "nll_loss" => x.nll_loss(target()?, &class_options()?),
        "mse_loss" => x.mse_loss(target()?, reduction()?),
        "l1_loss" => x.l1_loss(target()?, reduction()?),
        "smooth_l1_loss" => x.smooth_l1_loss(target()?, args.float("beta", 1.0)?, reduction()?),
        "huber_loss" => x.huber_loss(target()?, args.float("delta", 1.0)?, reduction()?),
        "binary_cross_entropy_with_logits" => x.binary_cross_entropy_with_logits(
            target()?,
            args.optional("weight")?,
            args.optional("pos_weight")?,
            reduction()?,
        ),
        "binary_cross_entropy" => {
            x.binary_cross_entropy(target()?, args.optional("weight")?, reduction()?)
        }
        "kl_div" => x.kl_div(target()?, args.flag("log_target", false)?, reduction()?),
        _ => return Ok(None),
    }?))
}
