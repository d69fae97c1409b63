//! From PyTorch's names and defaults to coracle's calls.

use coracle::{PadMode, ScatterReduce, Tensor};
use coracle_native::Wait;
use coracle_tests::harness::Outcome;

use crate::{arguments::Arguments, fft, layers, linalg, more};

pub fn call(op: &str, args: &Arguments<'_>) -> Outcome<Vec<Tensor>> {
    let families = [more::without_input, more::with_indices, linalg::call];
    if let Some(results) = families.iter().find_map(|family| family(op, args).transpose()) {
        return results;
    }
    Ok(vec![match op {
        "cat" => Tensor::cat(&args.tensors("tensors")?, args.int("dim", 0)?)?,
        "stack" => Tensor::stack(&args.tensors("tensors")?, args.int("dim", 0)?)?,
        "einsum" => {
            let equation = args.value("equation").and_then(|it| it.as_str()).unwrap_or_default();
            Tensor::einsum(equation, &args.tensors("operands")?)?
        }
        "embedding" => args.tensor("indices")?.embedding(args.tensor("weight")?)?,
        "scaled_dot_product_attention" => layers::attention(args)?,
        _ => return with_input(op, &args.as_tensor("input")?, args),
    }])
}

fn with_input(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Vec<Tensor>> {
    let (dim, keepdim) =
        (|default: isize| args.int("dim", default), || args.flag("keepdim", false));
    let descending = || args.flag("stable", false).and(args.flag("descending", false));
    let both = |(values, indices)| vec![values, indices];
    Ok(match op {
        "max_dim" => both(x.max_dim(args.int("dim", None)?, keepdim()?)?),
        "min_dim" => both(x.min_dim(args.int("dim", None)?, keepdim()?)?),
        "sort" => both(x.sort(dim(-1)?, descending()?)?),
        "argsort" => vec![x.argsort(dim(-1)?, descending()?)?],
        "topk" => both(x.topk(
            args.int("k", None)?,
            dim(-1)?,
            args.flag("sorted", true).and(args.flag("largest", true))?,
        )?),
        "unbind" => x.unbind(dim(0)?)?,
        "chunk" => x.chunk(args.int("chunks", None)?, dim(0)?)?,
        "split" => match args.value("size").filter(|size| size.is_array()) {
            Some(sizes) => {
                x.split_with_sizes(&serde_json::from_value::<Vec<_>>(sizes.clone())?, dim(0)?)?
            }
            None => x.split(args.int("size", None)?, dim(0)?)?,
        },
        "round" if args.value("decimals").is_some() => vec![x.round_to(args.int("decimals", 0)?)?],
        "nonzero" if args.flag("as_tuple", false)? => {
            x.reshape([x.shape(), &[1][x.ndim().min(1)..]].concat())?.nonzero().wait()?.unbind(1)?
        }
        "unique" => {
            args.flag("sorted", true)?;
            let found = x.unique().wait()?;
            let inverse = args.flag("return_inverse", false)?.then_some(found.inverse);
            let counts = args.flag("return_counts", false)?.then_some(found.counts);
            [found.values].into_iter().chain(inverse).chain(counts).collect()
        }
        "max_pool1d" | "max_pool2d" | "max_pool3d" => layers::max_pool(op, x, args)?,
        _ => {
            let families = [
                elementwise,
                reduction,
                shape,
                index,
                layers::layer,
                layers::loss,
                fft::call,
                more::op,
                more::layer,
            ];
            let found = families.iter().find_map(|family| family(op, x, args).transpose());
            vec![found.ok_or(format!("the op {op} is unknown"))??]
        }
    })
}

fn elementwise(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    macro_rules! by_name {
        ($arguments:tt: $($name:ident)*) => {
            match op {
                $(stringify!($name) => return Ok(Some(x.$name $arguments?)),)*
                _ => {}
            }
        };
    }
    by_name! { ():
        abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
        log log10 log1p log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan
        tanh trunc isfinite isinf isnan logical_not bitwise_not relu silu mish hardswish
        hardsigmoid logsigmoid
    }
    by_name! { (args.operand("other")?):
        mul remainder fmod floor_divide atan2 maximum minimum eq ne lt le gt ge bitwise_and
        bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift hypot logaddexp
    }
    by_name! { (&args.as_tensor("other")?): logical_and logical_or logical_xor matmul outer }
    let scaled = || match args.number("alpha")? {
        Some(alpha) => Ok(args.as_tensor("other")?.mul(alpha)?.into()),
        None => args.operand("other"),
    };
    by_name! { (scaled()?): add sub }

    Ok(Some(match op {
        "div" => match args.choice("rounding_mode", &[("", 0), ("trunc", 1), ("floor", 2)])? {
            0 => x.div(args.operand("other")?),
            1 => x.div_trunc(args.operand("other")?),
            _ => x.floor_divide(args.operand("other")?),
        },
        "pow" => x.pow(args.operand("exponent")?),
        "nan_to_num" => x.nan_to_num(
            args.float("nan", 0.0)?,
            args.maybe_float("posinf")?,
            args.maybe_float("neginf")?,
        ),
        "lerp" => x.lerp(args.tensor("end")?, args.operand("weight")?),
        "clamp" => match (args.value("min"), args.value("max")) {
            (_, None) => x.clamp_min(args.operand("min")?),
            (None, _) => x.clamp_max(args.operand("max")?),
            _ => x.clamp(args.operand("min")?, args.operand("max")?),
        },
        "where" => args.tensor("condition")?.where_cond(x, args.operand("other")?),
        "masked_fill" => x.masked_fill(args.tensor("mask")?, args.operand("value")?),
        "isclose" => x.isclose(
            &args.as_tensor("other")?,
            args.float("rtol", 1e-5)?,
            args.float("atol", 1e-8)?,
            args.flag("equal_nan", false)?,
        ),
        _ => return Ok(None),
    }?))
}

fn reduction(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let (dims, keepdim) = (|| args.ints("dim"), || args.flag("keepdim", false));
    let correction = || args.float("correction", args.float("unbiased", 1.0)?);
    // Unlike the other reductions, `any` and `all` take an empty list to mean no dimension.
    let names_none = || args.value("dim").and_then(|it| it.as_array()).is_some_and(Vec::is_empty);
    // These give i64 unasked.
    let takes_dtype = matches!(op, "sum" | "cumsum");
    if let Some(dtype) =
        takes_dtype.then(|| args.value("dtype")).flatten().filter(|it| *it != "i64")
    {
        return Err(format!("the dtype {dtype} is unknown").into());
    }
    Ok(Some(match op {
        "sum" => x.sum(dims()?, keepdim()?),
        "mean" => x.mean(dims()?, keepdim()?),
        "prod" => x.prod(dims()?, keepdim()?),
        "amax" => x.amax(dims()?, keepdim()?),
        "amin" => x.amin(dims()?, keepdim()?),
        "all" | "any" if names_none() => keepdim().map(|_| x.ne(0))?,
        "all" => x.all(dims()?, keepdim()?),
        "any" => x.any(dims()?, keepdim()?),
        "logsumexp" => x.logsumexp(dims()?, keepdim()?),
        "count_nonzero" => x.count_nonzero(dims()?),
        "var" => x.var(dims()?, correction()?, keepdim()?),
        "std" => x.std(dims()?, correction()?, keepdim()?),
        "vector_norm" => x.vector_norm(args.float("ord", 2.0)?, dims()?, keepdim()?),
        "argmax" | "argmin" => {
            let find = if op == "argmax" { Tensor::argmax } else { Tensor::argmin };
            match args.maybe_int("dim")? {
                Some(dim) => find(x, dim, keepdim()?),
                None => {
                    find(&x.flatten(0, -1)?, 0, false)?.reshape(vec![
                        1;
                        x.ndim()
                            * usize::from(keepdim()?)
                    ])
                }
            }
        }
        "cumsum" => x.cumsum(args.int("dim", None)?),
        "cumprod" => x.cumprod(args.int("dim", None)?),
        "cdist" => x.cdist(args.tensor("other")?, args.float("p", 2.0)?),
        _ => return Ok(None),
    }?))
}

fn shape(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let dim = || args.int("dim", None);
    Ok(Some(match op {
        "reshape" => x.reshape(args.ints("shape")?),
        "expand" => x.expand(args.ints("shape")?),
        "repeat" => x.repeat(args.ints("shape")?),
        "flatten" => x.flatten(args.int("start_dim", 0)?, args.int("end_dim", -1)?),
        "unflatten" => x.unflatten(dim()?, args.ints("sizes")?),
        "permute" => x.permute(args.ints("dims")?),
        "flip" => x.flip(args.ints("dims")?),
        "transpose" => x.transpose(args.int("dim0", None)?, args.int("dim1", None)?),
        "movedim" => x.movedim(args.ints("source")?, args.ints("destination")?),
        "squeeze" if args.value("dim").is_some() && args.ints("dim")?.is_empty() => Ok(x.clone()),
        "squeeze" => x.squeeze(args.ints("dim")?),
        "unsqueeze" => x.unsqueeze(dim()?),
        "narrow" => x.narrow(dim()?, args.int("start", None)?, args.int("length", None)?),
        "select" => x.select(dim()?, args.int("index", None)?),
        "slice" => x.slice(
            args.int("dim", 0)?,
            args.int("start", 0)?,
            args.int("end", i64::MAX)?,
            args.int("step", 1)?,
        ),
        "repeat_interleave" if args.is_tensor("repeats") => {
            // It is only a hint.
            args.value("output_size");
            x.repeat_interleave_by(args.tensor("repeats")?, args.maybe_int("dim")?).wait()
        }
        "repeat_interleave" => {
            x.repeat_interleave(args.int("repeats", None)?, args.maybe_int::<isize>("dim")?)
        }
        "roll" => x.roll(args.ints("shifts")?, args.ints("dims")?),
        "tril" => x.tril(args.int("diagonal", 0)?),
        "triu" => x.triu(args.int("diagonal", 0)?),
        "diagonal" => {
            x.diagonal(args.int("offset", 0)?, args.int("dim1", 0)?, args.int("dim2", 1)?)
        }
        "unfold" => x.unfold(dim()?, args.int("size", None)?, args.int("step", None)?),
        "pixel_shuffle" => x.pixel_shuffle(args.int("upscale_factor", None)?),
        "pad" => {
            use PadMode::{Circular, Constant, Reflect, Replicate};
            let modes = [
                ("constant", Constant(args.float("value", 0.0)?)),
                ("reflect", Reflect),
                ("replicate", Replicate),
                ("circular", Circular),
            ];
            x.pad(args.ints("pad")?, args.choice("mode", &modes)?)
        }
        _ => return Ok(None),
    }?))
}

fn index(op: &str, x: &Tensor, args: &Arguments<'_>) -> Outcome<Option<Tensor>> {
    let (dim, index) = (|| args.int("dim", None), || args.tensor("index"));
    let right = || {
        // Every index is an i32.
        args.flag("out_int32", true)?;
        args.choice("side", &[("", args.flag("right", false)?), ("left", false), ("right", true)])
    };
    Ok(Some(match op {
        "gather" => x.gather(dim()?, index()?),
        "index_select" => x.index_select(dim()?, index()?),
        "take_along_dim" => {
            x.take_along_dim(args.tensor("indices")?, args.maybe_int::<isize>("dim")?)
        }
        "scatter" if args.value("reduce").is_some() => {
            let reduce = args.choice(
                "reduce",
                &[("add", ScatterReduce::Sum), ("multiply", ScatterReduce::Prod)],
            )?;
            let src = args.as_tensor("src")?.to_dtype(x.dtype())?;
            let src = if args.is_tensor("src") { src } else { src.expand(index()?.shape())? };
            x.scatter_reduce(dim()?, index()?, &src, reduce, true)
        }
        "scatter" => x.scatter(dim()?, index()?, args.operand("src")?),
        "scatter_add" => x.scatter_add(dim()?, index()?, args.tensor("src")?),
        "index_add" => x.index_add(
            dim()?,
            index()?,
            &args.tensor("src")?.mul(args.number("alpha")?.unwrap_or(true.into()))?,
        ),
        "scatter_reduce" => {
            use ScatterReduce::{Amax, Amin, Mean, Prod, Sum};
            let reduce = args.choice(
                "reduce",
                &[("sum", Sum), ("prod", Prod), ("mean", Mean), ("amax", Amax), ("amin", Amin)],
            )?;
            x.scatter_reduce(
                dim()?,
                index()?,
                args.tensor("src")?,
                reduce,
                args.flag("include_self", true)?,
            )
        }
        "masked_select" => x.masked_select(args.tensor("mask")?).wait(),
        "nonzero" => x.nonzero().wait(),
        "one_hot" => match args.int::<i64>("num_classes", -1)? {
            -1 => x.one_hot(x.amax((), false)?.item::<i32>().wait()? as usize + 1),
            classes => x.one_hot(classes.try_into()?),
        },
        "bucketize" => x.bucketize(args.tensor("boundaries")?, right()?),
        "searchsorted" => match (args.tensor("boundaries")?, args.optional("sorter")?) {
            (unsorted, Some(order)) => unsorted.gather(-1, order)?.searchsorted(x, right()?),
            (sorted, None) => sorted.searchsorted(x, right()?),
        },
        "bincount" => x.bincount(args.optional("weights")?, args.int("minlength", 0)?).wait(),
        _ => return Ok(None),
    }?))
}
