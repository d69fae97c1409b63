//! Work of the usual sizes, which between it meets every hardware kernel. None of it is run.

use std::sync::Arc;

use coracle::{
    AttentionOptions, BlockFormat, ConvOptions, DType, Device, MatmulPrecision, PoolOptions,
    Result, Tensor,
    autograd::grad,
    geometric::{Aggregation, Edges, FpsOptions, SearchOptions, fps, knn},
};

const ODD: &str = "matmul, odd sizes";

/// Some sizes do not let every result be stored as a whole word, and sorts count digits in workgroup memory.
pub fn may_have_atomics(work: &str) -> bool {
    [ODD, "embedding", "radix"].iter().any(|it| work.starts_with(it))
}

fn stored(shape: &[usize], dtype: DType, on: &Device) -> Result<Tensor> {
    let bytes = vec![0; dtype.bytes(shape.iter().product()) as usize];
    Tensor::from_source(Arc::new(bytes), 0, shape, dtype, on)
}

fn products(on: &Device, add: &mut dyn FnMut(&str, Tensor)) -> Result<()> {
    let floats = |shape: &[usize]| stored(shape, DType::F32, on);
    let (square, vector) = (floats(&[4096, 4096])?, floats(&[1, 4096])?);
    add("matmul 4096, f32", square.matmul(&floats(&[4096, 4096])?)?);
    add(ODD, floats(&[2001, 999])?.matmul(&floats(&[999, 2003])?)?);
    add("matmul, split depth", floats(&[32, 8192])?.matmul(&floats(&[8192, 32])?)?);
    add("vector by columns", vector.matmul(&square)?);
    let blocks = BlockFormat::ALL.iter().copied().map(DType::Quantised);
    for dtype in [DType::F16, DType::BF16].into_iter().chain(blocks) {
        let [gate, up] = [stored(&[4096, 4096], dtype, on)?, stored(&[4096, 4096], dtype, on)?];
        add(&format!("prefill, {dtype}"), square.linear(&gate, None)?.add(&square)?);
        add(&format!("decode, {dtype}"), vector.linear(&gate, None)?.add(&vector)?);
        let gated = || vector.linear(&gate, None)?.silu()?.mul(vector.linear(&up, None)?);
        add(&format!("gated decode, {dtype}"), gated()?);
        if ["bf16", "q4_0", "q4_k", "q6_k"].contains(&dtype.name()) {
            let batch = floats(&[16, 4096])?.rms_norm(4096, Some(&floats(&[4096])?), 1e-5)?;
            add(&format!("16 tokens, {dtype}"), batch.linear(&gate, None)?);
            let batch = floats(&[16, 4096])?;
            add(
                &format!("16 tokens, gated, {dtype}"),
                batch.linear(&gate, None)?.silu()?.mul(batch.linear(&up, None)?)?,
            );
        }
        add(&format!("backward, {dtype}"), square.matmul(&gate)?);
        if !matches!(dtype, DType::Quantised(_)) {
            add(&format!("matmul 4096, {dtype}"), up.linear(&gate, None)?);
        }
        on.set_matmul_precision(MatmulPrecision::Highest);
        add(&format!("prefill, {dtype}, highest"), square.linear(&gate, None)?.add(&square)?);
        add(&format!("gated decode, {dtype}, highest"), gated()?);
        on.set_matmul_precision(MatmulPrecision::Auto);
        add(&format!("embedding, {dtype}"), Tensor::arange(64, on)?.embedding(&gate)?);
    }
    Ok(())
}

pub fn all(on: &Device) -> Result<Vec<(String, Tensor)>> {
    let floats = |shape: &[usize]| stored(shape, DType::F32, on);
    let mut all = Vec::new();
    let mut add = |name: &str, tensor| all.push((name.to_owned(), tensor));
    products(on, &mut add)?;
    for (size, tokens) in [(64, 1024), (128, 1024), (128, 1), (256, 1024)] {
        for dtype in [DType::F32, DType::BF16] {
            let query = floats(&[1, 32, tokens, size])?;
            let keys = stored(&[1, 8, 4096, size], dtype, on)?;
            let mixed =
                query.scaled_dot_product_attention(&keys, &keys, &AttentionOptions::causal())?;
            add(&format!("attention, {tokens} x {size}, {dtype}"), mixed);
        }
    }
    let keys = stored(&[1, 4, 4096, 128], DType::BF16, on)?;
    for heads in [28, 64] {
        let mixed = floats(&[1, heads, 1, 128])?.scaled_dot_product_attention(
            &keys,
            &keys,
            &AttentionOptions::default(),
        )?;
        add(&format!("attention, {heads} heads on 4"), mixed);
    }
    let (pool, table) =
        (stored(&[256, 64, 8, 128], DType::BF16, on)?, stored(&[32, 16], DType::I32, on)?);
    for tokens in [1, 256] {
        let pool = pool
            .reshape([-1, 8, 128])?
            .with_rows(&Tensor::from_vec(vec![5, 2], 2, on)?, &floats(&[2, 8, 128])?)?
            .reshape(pool.shape())?;
        let mixed = floats(&[32, 32, tokens, 128])?.paged_attention(
            &pool,
            &pool,
            &table,
            &table.select(1, 0)?,
            &AttentionOptions::default(),
        )?;
        add(&format!("attention to pages, {tokens}"), mixed);
    }
    for (size, dtype) in
        [(64, DType::F32), (128, DType::F32), (64, DType::BF16), (128, DType::BF16)]
    {
        let x = stored(&[1, 8, 1024, size], dtype, on)?.with_grad()?;
        if size == 64 {
            let options = AttentionOptions::causal()
                .mask(&floats(&[1024, 1024])?)
                .soft_cap(30.0)
                .sinks(&floats(&[8])?)
                .dropout(0.1);
            let mixed = x.scaled_dot_product_attention(&x, &x, &options)?;
            add(
                &format!("attention with extras, {dtype}"),
                grad(&mixed.sum((), false)?, &[&x])?.remove(0),
            );
        }
        let mixed = x.scaled_dot_product_attention(&x, &x, &AttentionOptions::causal())?;
        add(
            &format!("attention's gradient, {size}, {dtype}"),
            grad(&mixed.sum((), false)?, &[&x])?.remove(0),
        );
    }
    let images = floats(&[32, 128, 56, 56])?.with_grad()?;
    for (name, groups) in [("convolution", 1), ("depthwise", 128)] {
        let filters = floats(&[128, 128 / groups, 3, 3])?.with_grad()?;
        let y = images.conv2d(&filters, None, &ConvOptions::default().padding(1).groups(groups))?;
        let mut grads = grad(&y.mul(images.detach())?.sum((), false)?, &[&images, &filters])?;
        add(&format!("{name}, for the weight"), grads.remove(1));
        add(&format!("{name}, for the input"), grads.remove(0));
        add(name, y);
    }
    let [halves, filters] =
        [[32, 128, 56, 56], [128, 128, 3, 3]].map(|it| stored(&it, DType::BF16, on));
    let y = halves?.conv2d(&filters?, None, &ConvOptions::default().padding(1))?;
    add("convolution, bf16", y.relu()?);
    let (halves, options) = (
        stored(&[32, 128, 56, 56], DType::BF16, on)?,
        ConvOptions::default().padding(1).groups(128),
    );
    add(
        "depthwise, bf16",
        halves.conv2d(&stored(&[128, 1, 3, 3], DType::BF16, on)?, None, &options)?,
    );
    add("norm, bf16", halves.rms_norm(56, None, 1e-5)?);
    add("elementwise, bf16", stored(&[4096, 1024], DType::BF16, on)?.silu()?);
    let pooled = images.max_pool2d(&PoolOptions::new(2))?;
    add("pooling and its gradient", grad(&pooled.sum((), false)?, &[&images])?.remove(0));
    let (x, weight) = (floats(&[4096, 1024])?, floats(&[1024])?);
    add("layer norm", x.layer_norm(1024, Some(&weight), Some(&weight), 1e-5)?);
    add("softmax", x.softmax(1)?);
    add("sums and maxima", x.amax(1, false)?.narrow(0, 0, 1024)?.add(x.sum(0, false)?)?);
    add("transpose", x.transpose(0, 1)?.gelu()?);
    add("sort", weight.narrow(0, 0, 2)?.argsort(0, false)?);
    add("radix sort", x.flatten(0, 1)?.argsort(0, false)?);
    add("radix selection", x.topk(50, 1, true)?.0.nucleus(0.9)?);
    let leaf = x.with_grad()?;
    add(
        "a norm's gradient",
        grad(
            &leaf.layer_norm(1024, Some(&weight), None, 1e-5)?.mul(&x)?.sum((), false)?,
            &[&leaf],
        )?
        .remove(0),
    );
    add("scan", weight.cumsum(0)?);
    add("search", weight.searchsorted(&x, false)?);
    geometric(on, &mut add)?;
    Ok(all)
}

fn geometric(on: &Device, add: &mut dyn FnMut(&str, Tensor)) -> Result<()> {
    let floats = |shape: &[usize]| stored(shape, DType::F32, on);
    let (points, x) = (floats(&[2, 3])?, floats(&[2, 128])?);
    let (cloud, options) = (floats(&[32, 3])?, SearchOptions::default());
    add("32 neighbours", knn(&cloud, &points, 32, &options)?.padded()?);
    add("farthest points", fps(&cloud, 0.5, &FpsOptions::default())?.padded()?);
    let (edges, weights) =
        (Edges::new(&stored(&[2, 2], DType::I32, on)?, 2)?, floats(&[2])?.with_grad()?);
    let sums = edges.propagate(&x, Some(&weights), Aggregation::Sum)?;
    add("messages, for the weights", grad(&sums.sum((), false)?, &[&weights])?.remove(0));
    add("messages", sums);
    Ok(())
}
