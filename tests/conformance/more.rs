//! Complex numbers, and the ops that are made of others.

use coracle::{
    BagMode, BagOptions, CtcOptions, Indexing, QuantileMethod, RunningStats, SampleMode,
    SampleOptions, SamplePadding, Tensor,
};
use coracle_tests::harness::Outcome;

use crate::{
    arguments::Arguments,
    layers::{conv_options, reduction},
};

pub fn without_input(op: &str, args: &Arguments<'_>) -> Outcome<Option<Vec<Tensor>>> {
    Ok(Some(vec![match op {
        "complex" => Tensor::complex(args.tensor("real")?, args.tensor("imag")?),
        "polar" => Tensor::polar(args.tensor("abs")?, args.tensor("angle")?),
        "meshgrid" => {
            let indexing =
                args.choice("indexing", &[("ij", Indexing::Ij), ("xy", Indexing::Xy)])?;
            return Ok(Some(Tensor::meshgrid(&args.tensors("tensors")?, indexing)?));
        }
        "isin" => args
            .as_tensor("elements")?
            .isin(&args.as_tensor("test_elements")?)?
            .ne(args.flag("invert", false)?),
        "affine_grid" => args
            .tensor("theta")?
            .affine_grid(args.ints("size")?, args.flag("align_corners", false)?),
        "embedding_bag" => {
            let modes = [("mean", BagMode::Mean), ("sum", BagMode::Sum), ("max", BagMode::Max)];
            let options = BagOptions::default()
                .mode(args.choice("mode", &modes)?)
                .include_last_offset(args.flag("include_last_offset", false)?);
            let options = args.optional("offsets")?.into_iter().fold(options, BagOptions::offsets);
            let options = args
                .optional("per_sample_weights")?
                .into_iter()
                .fold(options, BagOptions::per_sample_weights);
            let options =
                args.maybe_int("padding_idx")?.into_iter().fold(options, BagOptions::padding_idx);
            args.tensor("indices")?.embedding_bag(args.tensor("weight")?, &options)
        }
        "ctc_loss" => {
            let options = CtcOptions::default()
                .blank(args.int("blank", 0)?)
                .reduction(reduction(args)?)
                .zero_infinity(args.flag("zero_infinity", false)?);
            args.tensor("log_probs")?.ctc_loss(
                args.tensor("targets")?,
                args.tensor("input_lengths")?,
                args.tensor("target_lengths")?,
                options,
            )
        }
        _ => return Ok(None),
    }?]))
}

pub fn with_indices(op: &str, args: &Arguments<'_>) -> Outcome<Option<Vec<Tensor>>> {
    let (x, dim, keepdim) =
        (|| args.tensor("input"), || args.int("dim", -1), || args.flag("keepdim", false));
    let (values, indices) = match op {
        "median" => x()?.median(dim()?, keepdim()?),
        "kthvalue" => x()?.kthvalue(args.int("k", None)?, dim()?, keepdim()?),
        "cummax" => x()?.cummax(dim()?),
        "cummin" => x()?.cummin(dim()?),
        "adaptive_max_pool2d" if args.flag("return_indices", false)? => {
            x()?.adaptive_max_pool2d_with_indices(args.ints("output_size")?)
        }
        _ => return Ok(None),
    }?;
    Ok(Some(vec![values, indices]))
}

pub fn op(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    macro_rules! by_name {
        ($($name:ident)*) => {
            match op {
                $(stringify!($name) => return Ok(Some(x.$name()?)),)*
                _ => {}
            }
        };
    }
    by_name!(real imag angle conj view_as_real view_as_complex trace lgamma digamma erfinv sinc corrcoef);
    let (dim, keepdim) = (|| args.int("dim", -1), || args.flag("keepdim", false));
    let (beta, alpha) = (|| args.float("beta", 1.0), || args.float("alpha", 1.0));
    Ok(Some(match op {
        "dot" => x.dot(args.tensor("other")?),
        "mv" => x.mv(args.tensor("vec")?),
        "bmm" => x.bmm(args.tensor("mat2")?),
        "addmm" => x.addmm(args.tensor("mat1")?, args.tensor("mat2")?, beta()?, alpha()?),
        "baddbmm" => x.baddbmm(args.tensor("batch1")?, args.tensor("batch2")?, beta()?, alpha()?),
        "kron" => x.kron(args.tensor("other")?),
        "tensordot" => {
            let [dims, other_dims]: [Vec<i64>; 2] =
                match args.value("dims").filter(|it| it.is_array()) {
                    Some(lists) => serde_json::from_value(lists.clone())?,
                    None => args
                        .int("dims", 2)
                        .map(|count: i64| [(-count..0).collect(), (0..count).collect()])?,
                };
            x.tensordot(args.tensor("other")?, dims, other_dims)
        }
        "diag" => x.diag(args.int("diagonal", 0)?),
        "diag_embed" => {
            x.diag_embed(args.int("offset", 0)?, args.int("dim1", -2)?, args.int("dim2", -1)?)
        }
        "tile" => x.tile(args.ints("dims")?),
        "rot90" => x.rot90(args.int("k", 1)?, args.ints_or("dims", &[0, 1])?),
        "diff" => {
            x.diff(args.int("n", 1)?, dim()?, args.optional("prepend")?, args.optional("append")?)
        }
        "quantile" => {
            use QuantileMethod::{Higher, Linear, Lower, Midpoint, Nearest};
            let methods = [
                ("linear", Linear),
                ("lower", Lower),
                ("higher", Higher),
                ("midpoint", Midpoint),
                ("nearest", Nearest),
            ];
            x.quantile(
                args.operand("q")?,
                args.maybe_int::<isize>("dim")?,
                keepdim()?,
                args.choice("interpolation", &methods)?,
            )
        }
        "logcumsumexp" => x.logcumsumexp(dim()?),
        "nansum" => x.nansum(args.ints("dim")?, keepdim()?),
        "nanmean" => x.nanmean(args.ints("dim")?, keepdim()?),
        "histc" => {
            x.histc(args.int("bins", 100)?, args.float("min", 0.0)?, args.float("max", 0.0)?)
        }
        "cov" => x.cov(
            args.float("correction", 1.0)?,
            args.optional("fweights")?,
            args.optional("aweights")?,
        ),
        "xlogy" => x.xlogy(args.operand("other")?),
        "logit" => x.logit(args.maybe_float("eps")?),
        "copysign" => x.copysign(args.operand("other")?),
        "index_put" => x.index_put(
            &args.tensors("indices")?,
            args.tensor("values")?,
            args.flag("accumulate", false)?,
        ),
        "index_fill" => x.index_fill(dim()?, args.tensor("index")?, args.operand("value")?),
        "masked_scatter" => x.masked_scatter(args.tensor("mask")?, args.tensor("source")?),
        _ => return Ok(None),
    }?))
}

pub fn layer(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    Ok(Some(match op {
        "grid_sample" => {
            let modes = [
                ("bilinear", SampleMode::Linear),
                ("nearest", SampleMode::Nearest),
                ("bicubic", SampleMode::Cubic),
            ];
            let paddings = [
                ("zeros", SamplePadding::Zeros),
                ("border", SamplePadding::Border),
                ("reflection", SamplePadding::Reflection),
            ];
            let options = SampleOptions::default()
                .mode(args.choice("mode", &modes)?)
                .padding(args.choice("padding_mode", &paddings)?);
            x.grid_sample(
                args.tensor("grid")?,
                options.align_corners(args.flag("align_corners", false)?),
            )
        }
        "instance_norm" => {
            // The momentum affects only the running statistics, which are no output.
            args.float("momentum", 0.1)?;
            let (weight, bias, eps) =
                (args.optional("weight")?, args.optional("bias")?, args.float("eps", 1e-5)? as f32);
            let stats =
                args.optional("running_mean")?.cloned().zip(args.optional("running_var")?.cloned());
            match (args.flag("use_input_stats", true)?, stats) {
                (false, Some((mean, var))) => {
                    x.batch_norm(&RunningStats { mean, var }, weight, bias, eps)
                }
                _ => x.instance_norm(weight, bias, eps),
            }
        }
        "im2col" => x.im2col(args.ints("kernel_size")?, &conv_options(args)?),
        "fold" => {
            x.fold(args.ints("output_size")?, args.ints("kernel_size")?, &conv_options(args)?)
        }
        "pixel_unshuffle" => x.pixel_unshuffle(args.int("downscale_factor", None)?),
        "adaptive_max_pool2d" => x.adaptive_max_pool2d(args.ints("output_size")?),
        _ => return Ok(None),
    }?))
}
