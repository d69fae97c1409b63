//! One table of ops. On the CPU their first and second derivatives are checked against finite
//! differences, and every other set-up is checked against the CPU.

use coracle::{autograd::Backward, *};
use coracle_native::Wait;
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    harness::{Outcome, Suite},
};

/// The source text, the shapes of the inputs, and the op.
type Case = (&'static str, &'static [&'static [usize]], fn(&[Tensor]) -> Result<Tensor>);

macro_rules! cases {
    ($(|$($input:ident $shape:tt),*| $body:expr;)*) => {
        &[$((stringify!($body), &[$(&$shape),*], |inputs| {
            let [$($input),*] = inputs else { unreachable!() };
            $body
        })),*]
    };
}

const CASES: &[Case] = cases! {
    |x [7]| Ok(x.exp()? + x.exp2()? * x.expm1()? + x.erf()? * x.erfc()? + x.sigmoid()? * x.tanh()?);
    |x [7]| Ok(x.sin()? * x.cos()? + x.tan()? + x.atan()? + x.sinh()? * x.cosh()? + x.asinh()?);
    |x [7]| Ok((x / 2).asin()? * (x / 2).acos()? + (x / 2).atanh()? + (x + 3).acosh()? + (x / 2).log1p()?);
    |x [7]| Ok((x + 2).log()? * (x + 2).log2()? + (x + 2).log10()? + (x + 2).sqrt()? + (x + 2).rsqrt()?);
    |x [7]| Ok(x.gelu()? + x.gelu_tanh()? * x.silu()? + x.mish()? + x.logsigmoid()? + x.softplus(2.0, 20.0)?);
    |x [7]| Ok(x.relu()? * x.abs()? + x.elu(0.5)? * x.leaky_relu(0.1)? + x.hardswish()? + x.frac()?);
    |a [3, 1], b [4]| Ok(a / (b + 2) + (a + 2).pow(b)? + a.atan2(b + 2)? + a.hypot(b + 2)? + a.logaddexp(b)?);
    |a [5], b [5]| Ok(a.maximum(b * 0.001)? * a.clamp(-2, b + 2)? + a.lerp(b, a * b)? + (a + 7).remainder(b / 2 + 4.5)?);
    |x [3, 4, 2]| Ok(x.sum([0, 2], true)? * x.amax(1, true)? + x.mean(0, true)? * x.min_dim(2, true)?.0);
    |x [3, 4]| Ok(x.prod((), true)? + x.cumprod(1)? * x.cumsum(0)?);
    |x [2, 4]| (x * Tensor::arange(4, x.device())?.fmod(2)?).cumprod(1)?.add(x.prod(1, true)?);
    |x [3, 5]| Ok(x.var(1, 1.0, true)? + x.std(0, 0.0, true)? + x.logsumexp(1, true)? + x.vector_norm(3.0, 0, true)?);
    |a [2, 1, 3, 4], b [2, 4, 5]| a.matmul(b)?.tanh();
    |x [2, 3, 4], w [5, 4], b [5]| x.linear(w, Some(b))?.square();
    |a [2, 3, 3], b [3, 4]| Tensor::einsum("bii,ij,ik->bkj", &[a, b, b]);
    |a [3, 4], b [2, 4]| Ok(a.cdist(b, 2.0)? * a.normalize(2.0, 1, 1e-12)?.cosine_similarity(&b.i(0)?, 1, 1e-8)?.unsqueeze(1)?);
    |x [4, 5]| Ok(x.i((1.., step(.., 2)))?.flip(0)? * x.diagonal(1, 0, 1)?.i(..3)? + x.roll(2, 1)?.tril(0)?.i((..3, 2..))?);
    |x [2, 7]| x.unfold(1, 3, 2)?.repeat([2, 1, 1])?.repeat_interleave(2, 1)?.square();
    |a [2, 3], b [2, 2]| Tensor::stack(&Tensor::cat(&[a, b, a], 1)?.exp()?.chunk(2, 1)?, 0)?.slice_scatter(&a.i((.., NewAxis, 0..1))?.expand([2, 1, 4])?, 1, 1);
    |x [1, 3, 4]| x.pad([2, 1], PadMode::Reflect)?.pad([1, 0, 0, 2], PadMode::Replicate)?.pad([1, 1], PadMode::Circular)?.pad([-1, 2], PadMode::Constant(1.0))?.exp();
    |x [4, 3]| Ok(x.gather(0, &indices(x, &[5, 2], 4)?)?.square()? * x.index_select(0, &indices(x, &[5], 4)?)?.i((.., 1..))?);
    |x [4, 3], s [6, 3]| x.scatter_add(0, &indices(x, &[6, 2], 4)?, s)?.index_add(0, &indices(x, &[6], 4)?, &s.square()?)?.square();
    |x [4, 3], s [6, 3]| x.scatter_reduce(0, &indices(x, &[6, 3], 4)?, s, ScatterReduce::Mean, false)?.square();
    |x [4, 3], s [6, 3]| (x / 100).scatter_reduce(0, &indices(x, &[6, 3], 4)?, s, ScatterReduce::Amax, true)?.square();
    |x [2, 7]| Ok(x.sort(1, true)?.0.i((.., ..3))? * x.topk(3, 1, false)?.0);
    |x [3, 4]| x.masked_select(&x.gt(0)?).wait()?.square();
    |x [3, 6]| Ok(x.softmax(1)? * x.log_softmax(0)? + x.glu(1)?.repeat([1, 2])?);
    |x [3, 6], w [6], b [6]| Ok(x.layer_norm(6, Some(w), Some(b), 0.1)? * x.rms_norm(6, Some(w), 0.1)?);
    |x [3, 4, 2], w [4], b [4]| Ok(x.group_norm(2, Some(w), Some(b), 0.1)? * x.batch_norm_train(Some(w), Some(b), 0.1)?.0);
    |x [2, 4, 7], w [6, 2, 3], b [6]| x.conv1d(w, Some(b), &ConvOptions::default().stride(2).padding(2).dilation(2).groups(2))?.tanh();
    |x [3, 2, 5, 4], w [5, 2, 3, 2]| x.conv2d(w, None, &ConvOptions::default().same_padding())?.tanh();
    |x [1, 2, 2, 3, 2], w [2, 2, 2, 2, 2]| x.conv_transpose3d(w, None, &ConvOptions::default().stride([1, 2, 3]).padding([0, 1, 0]))?.tanh();
    |x [2, 5, 6]| x.max_pool2d(&PoolOptions::new([3, 2]).stride([2, 1]).padding(1).dilation([1, 2]).ceil_mode(true))?.square();
    |x [1, 3, 4, 5]| x.avg_pool3d(&PoolOptions::new(2).stride([1, 2, 2]).padding(1).count_include_pad(false))?.square();
    |x [1, 2, 4, 5]| x.interpolate(&Resize::by(&[1.5]), Interpolation::Cubic { align_corners: false })?.adaptive_avg_pool2d([4, 3])?.square();
    |q [4, 3, 4], k [2, 5, 4], v [2, 5, 4]| q.scaled_dot_product_attention(k, v, &AttentionOptions::causal_from(1));
    |x [3, 4], m [3, 3]| x.scaled_dot_product_attention(x, x, &AttentionOptions::default())?.scaled_dot_product_attention(x, x, &AttentionOptions::default().mask(m));
    |x [4, 3, 2]| x.cross_entropy_with(&indices(x, &[4, 2], 3)?, &ClassOptions::default().ignore_index(1).label_smoothing(0.2));
    |x [3, 4], t [3, 4]| Ok(x.binary_cross_entropy_with_logits(t, None, None, Reduction::Mean)? + x.kl_div(&(t + 2), false, Reduction::BatchMean)? + x.huber_loss(t, 3.0, Reduction::Sum)?);
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], derivatives_match_finite_differences);
    suite.add_on(Setup::FUSED, a_scattered_product_with_zeros);
    suite.add_on(&Setup::ALL[1..], values_and_gradients_match_the_cpu);
}

fn indices(like: &Tensor, shape: &[usize], size: usize) -> Result<Tensor> {
    let mut random = Random(3);
    Array::from_fn(shape, |_| random.below(size) as f64).tensor(DType::I32, like.device())
}

/// Distinct and away from zero, so that a small step crosses no kink.
fn inputs(case: &Case, seed: u64) -> Vec<Array> {
    let mut random = Random(seed);
    let array = |shape: &&[usize]| {
        let count: usize = shape.iter().product();
        let mut values: Vec<_> = (0..count)
            .map(|at| (0.1 + 0.8 * at as f64 / count as f64) * [1.0, -1.0][at % 2])
            .collect();
        (1..count).for_each(|at| values.swap(at, random.below(at + 1)));
        Array { shape: shape.to_vec(), values }
    };
    case.1.iter().map(array).collect()
}

/// The dot product with fixed random weights.
fn projected(tensors: &[Tensor], seed: u64) -> Result<Tensor> {
    let term = |(tensor, seed): (&Tensor, u64)| {
        (tensor * Array::random(tensor.shape(), seed).on(tensor.device())?).sum((), false)
    };
    Tensor::stack(&tensors.iter().zip(seed..).map(term).collect::<Result<Vec<_>>>()?, 0)?
        .sum((), false)
}

/// The output, and the gradients of its projection.
fn run(case: &Case, leaves: &[Tensor], create_graph: bool) -> Result<(Tensor, Vec<Tensor>)> {
    let output = case.2(leaves)?;
    let pass = Backward::of(&projected(std::slice::from_ref(&output), 10)?)?;
    Ok((
        output,
        if create_graph { pass.create_graph() } else { pass }
            .grad(&leaves.iter().collect::<Vec<_>>())?,
    ))
}

fn derivatives_match_finite_differences() -> Outcome {
    const STEP: f64 = 2e-3;
    for (case, seed) in CASES.iter().flat_map(|case| (0..3).map(move |seed| (case, seed))) {
        let inputs = inputs(case, seed);
        // Moved along the direction that `projected` has for the seed 20.
        let leaves = |by: f64| {
            let moved = |(input, seed): (&Array, u64)| {
                let direction = Array::random(&input.shape, seed);
                Array::from_fn(&input.shape, |at| input.at(at) + by * direction.at(at))
                    .on(&Device::cpu())?
                    .with_grad()
            };
            inputs.iter().zip(20..).map(moved).collect::<Result<Vec<_>>>()
        };
        let (here, (ahead, behind)) =
            (leaves(0.0)?, (run(case, &leaves(STEP)?, false)?, run(case, &leaves(-STEP)?, false)?));
        let slope = projected(&[(ahead.0 - behind.0) / (2.0 * STEP)], 10)?;
        Array::read(&slope)?.assert_is(
            &projected(&run(case, &here, false)?.1, 20)?,
            3e-3,
            (case.0, seed),
        );

        let along = projected(&run(case, &here, true)?.1, 20)?;
        let curvatures = autograd::grad(&along, &here.iter().collect::<Vec<_>>())
            .map_err(|it| format!("{}: {it}", case.0))?;
        for ((ahead, behind), curvature) in ahead.1.iter().zip(&behind.1).zip(&curvatures) {
            Array::read(&((ahead - behind) / (2.0 * STEP)))?.assert_is(
                curvature,
                3e-3,
                ("second", case.0, seed),
            );
        }
    }
    Ok(())
}

fn values_and_gradients_match_the_cpu(device: &Device) -> Outcome {
    for case in CASES {
        let results = |device: &Device, strided: bool| {
            let leaf = |it: &Array| {
                if strided { it.strided(DType::F32, device) } else { it.on(device) }?.with_grad()
            };
            let (output, mut all) =
                run(case, &inputs(case, 7).iter().map(leaf).collect::<Result<Vec<_>>>()?, false)?;
            all.push(output);
            eval(&all.iter().collect::<Vec<_>>()).wait().map(|()| all)
        };
        for (want, got) in results(&Device::cpu(), false)?.iter().zip(results(device, true)?) {
            Array::read(want)?.assert_is(&got, 2e-5, case.0);
        }
    }
    Ok(())
}

fn a_scattered_product_with_zeros(device: &Device) -> Outcome {
    let leaf = |values: &[f32]| Tensor::from_slice(values, values.len(), device)?.with_grad();
    let (base, source) = (leaf(&[2., 3., 0., 7.])?, leaf(&[5., 0., 4., 6., 0.])?);
    let index = Tensor::from_slice(&[0, 1, 0, 1, 2], 5, device)?;
    let product = base.scatter_reduce(0, &index, &source, ScatterReduce::Prod, true)?;
    let grads = autograd::grad(&product.sum((), false)?, &[&base, &source])?;
    assert_eq!(product.to_vec::<f32>().wait()?, [40., 0., 0., 7.]);
    assert_eq!(grads[0].to_vec::<f32>().wait()?, [20., 0., 0., 1.]);
    assert_eq!(grads[1].to_vec::<f32>().wait()?, [8., 18., 10., 0., 0.]);
    Ok(())
}
