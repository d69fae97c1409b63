//! Ops whose operands exceed the budget or a binding, with their gradients.

use coracle::{
    AttentionOptions, ByteSize, ConvOptions, DType, Device, DeviceChoice, ErrorKind, Interpolation,
    PoolOptions, Resize, Result, Tensor, autograd::Backward,
};
use coracle_native::{Wait, native_options};
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_mentions},
};

use crate::paging::assert_kept_its_budget;

type Op = fn(&[Tensor]) -> Result<Tensor>;

/// Each has an operand of over 1 MiB, which is more than all the room.
const CASES: &[(&str, &[&[usize]], Op)] = &[
    ("matmul", &[&[600, 520], &[520, 570]], |x| x[0].matmul(&x[1])),
    ("deep_matmul", &[&[3, 5, 30_000], &[30_000, 9]], |x| x[0].matmul(&x[1])?.div(50)),
    ("convolution", &[&[2, 3, 230, 200], &[4, 3, 3, 3], &[4]], |x| {
        x[0].conv2d(&x[1], Some(&x[2]), &ConvOptions::default().padding(1))
    }),
    ("volume", &[&[1, 2, 50, 54, 58], &[3, 2, 3, 3, 3]], |x| {
        x[0].conv3d(&x[1], None, &ConvOptions::default().stride(2))
    }),
    ("wide_convolution", &[&[1, 180, 5, 5], &[180, 180, 3, 3]], |x| {
        x[0].conv_transpose2d(&x[1], None, &ConvOptions::default())
    }),
    ("attention", &[&[2, 4, 300, 128], &[2, 2, 300, 128], &[2, 2, 300, 128]], |x| {
        x[0].scaled_dot_product_attention(&x[1], &x[2], &AttentionOptions::causal_from(0))
    }),
    ("attention_to_many", &[&[1, 2, 3, 64], &[1, 1, 5000, 64], &[1, 1, 5000, 64]], |x| {
        x[0].scaled_dot_product_attention(&x[1], &x[2], &AttentionOptions::default())
    }),
    ("embedding", &[&[3000, 100]], |x| {
        Tensor::arange(700, x[0].device())?.mul(1237)?.remainder(2999)?.embedding(&x[0])
    }),
    ("elementwise", &[&[700, 450], &[450, 700], &[450]], |x| {
        x[0].mul(x[1].transpose(0, 1)?)?.add(&x[2])?.tanh()
    }),
    ("reductions", &[&[40, 90, 80]], |x| {
        x[0].sum(1, true)?.mul(x[0].amax(0, true)?)?.add(x[0].mean((), false)?)
    }),
    ("layer_norm", &[&[900, 330], &[330]], |x| x[0].layer_norm(330, Some(&x[1]), None, 1e-5)),
    ("group_norm", &[&[1, 4, 70_000], &[4]], |x| x[0].group_norm(1, Some(&x[1]), None, 1e-5)),
    ("softmax", &[&[2, 300_000]], |x| x[0].softmax(1)?.mul(1e5)?.add(x[0].log_softmax(0)?)),
    ("pooling", &[&[1, 2, 400, 390]], |x| {
        let options = PoolOptions::new(3).stride(2).padding(1);
        x[0].max_pool2d(&options)?.add(x[0].avg_pool2d(&options)?)
    }),
    ("concat", &[&[300, 900], &[300, 77], &[41, 977]], |x| {
        Tensor::cat(&[&Tensor::cat(&x[..2], 1)?, &x[2]], 0)
    }),
    ("upsampling", &[&[1, 2, 380, 370]], |x| {
        x[0].interpolate(&Resize::by(&[1.5]), Interpolation::Linear { align_corners: false })
    }),
    ("cross_entropy", &[&[60, 5000]], |x| {
        x[0].cross_entropy(&Tensor::arange(60, x[0].device())?.mul(83)?)?.mul(1e4)
    }),
];

pub fn register(suite: &mut Suite) {
    for &(name, shapes, op) in CASES {
        for (setup, choice, kib) in
            [(Setup::Cpu, DeviceChoice::Cpu, 900), (Setup::GpuSoftware, DeviceChoice::Gpu(0), 2000)]
        {
            suite.add_named(
                format!("splitting::{name}::{}", setup.name()),
                setup.needs(),
                move || {
                    let device = open(budgeted(choice, ByteSize(kib << 10)));
                    agree(shapes, &op, &device, name)?;
                    assert_kept_its_budget(&device);
                    Ok(())
                },
            );
        }
    }
    suite.add_on_both(windows_of_any_geometry);
    suite.add(&[], resizing_in_bands);
    suite.add_on_both(an_op_that_cannot_be_split_says_so);
    suite.add(&[Need::Gpu], a_result_larger_than_a_binding);
}

/// The result, and the gradients of a random weighting of it.
fn outcomes(
    shapes: &[&[usize]],
    op: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    device: &Device,
) -> Result<Vec<Tensor>> {
    let inputs = shapes
        .iter()
        .zip(1..)
        .map(|(shape, seed)| Array::random(shape, seed).on(device)?.with_grad());
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let result = op(&inputs)?;
    let weights = Array::random(result.shape(), 9).on(device)?;
    let grads =
        Backward::weighted(&[(&result, &weights)])?.grad(&inputs.iter().collect::<Vec<_>>())?;
    Ok([vec![result], grads].concat())
}

fn agree(
    shapes: &[&[usize]],
    op: &dyn Fn(&[Tensor]) -> Result<Tensor>,
    device: &Device,
    case: impl std::fmt::Debug,
) -> Outcome {
    let got = outcomes(shapes, op, device)?;
    coracle::eval(&got.iter().collect::<Vec<_>>()).wait()?;
    for (at, (want, got)) in outcomes(shapes, op, &Device::cpu())?.iter().zip(got).enumerate() {
        // Tiles add up in another order, so an element's error goes with the size of its terms.
        let want = Array::read(want)?;
        let largest = want.values.iter().fold(0.0, |most, it| it.abs().max(most));
        let mismatch = want.mismatch(&Array::read(&got)?, 2e-5 * largest, 0.0);
        assert_eq!(mismatch, None, "{case:?}, tensor {at}");
    }
    Ok(())
}

fn windows_of_any_geometry(choice: DeviceChoice) -> Outcome {
    let devices =
        [40, 130, 700].map(|tile| open(native_options(choice).tiles_of(tile.try_into().unwrap())));
    for seed in 0..if choice == DeviceChoice::Cpu { 120 } else { 4 } {
        let mut random = Random(seed);
        let mut pair =
            |least: usize, choices: usize| [(); 2].map(|()| least + random.below(choices));
        let (kernel, stride, dilation, padding) = (pair(1, 3), pair(1, 3), pair(1, 2), pair(0, 3));
        let (plane, [batch, groups], [channels, filters]) = (pair(6, 9), pair(1, 2), pair(1, 4));
        let images = [batch, groups * channels, plane[0], plane[1]];
        let options = ConvOptions::default()
            .stride(stride)
            .dilation(dilation)
            .padding(padding)
            .groups(groups);
        let pooling = PoolOptions::new(kernel)
            .stride(stride)
            .padding(kernel.map(|it| it / 2))
            .ceil_mode(seed % 2 == 0);
        let device = &devices[seed as usize % 3];
        let weight = [groups * filters, channels, kernel[0], kernel[1]];
        agree(&[&images, &weight], &|x| x[0].conv2d(&x[1], None, &options), device, seed)?;
        let weight = [groups * channels, filters, kernel[0], kernel[1]];
        agree(
            &[&images, &weight],
            &|x| x[0].conv_transpose2d(&x[1], None, &options),
            device,
            seed,
        )?;
        agree(
            &[&images],
            &|x| x[0].max_pool2d(&pooling)?.add(x[0].avg_pool2d(&pooling)?),
            device,
            seed,
        )?;
    }
    Ok(())
}

fn resizing_in_bands() -> Outcome {
    use Interpolation::{Area, Cubic, Linear, Nearest, NearestExact};
    let device = open(budgeted(DeviceChoice::Cpu, ByteSize(256 << 10)));
    for mode in [
        Nearest,
        NearestExact,
        Area,
        Linear { align_corners: true },
        Cubic { align_corners: false },
    ] {
        for size in [[171, 40], [23, 90], [1, 7]] {
            agree(
                &[&[2, 1, 83, 50]],
                &|x| x[0].interpolate(&Resize::to(size), mode),
                &device,
                (mode, size),
            )?;
        }
    }
    Ok(())
}

fn an_op_that_cannot_be_split_says_so(choice: DeviceChoice) -> Outcome {
    let (device, values) = (open(budgeted(choice, ByteSize::mib(2))), Array::random(&[400_000], 1));
    let sorted = values.on(&device)?.sort(0, false)?.0;
    let error = sorted.eval().wait().unwrap_err();
    let ErrorKind::Budget { working_set, sufficient, .. } = *error.kind() else {
        return Err(error.into());
    };
    assert!(working_set > ByteSize::mib(2));
    assert_mentions(&error.to_string(), &["sort", "2MiB", &working_set.to_string()]);
    device.set_budget(sufficient).wait()?;
    assert!(Array::read(&sorted)?.values.is_sorted());
    Ok(())
}

fn a_result_larger_than_a_binding() -> Outcome {
    let device = open(Setup::GpuHardware.options());
    let column = Tensor::arange(6000, &device)?.remainder(7)?.to_dtype(DType::F32)?.unsqueeze(1)?;
    let table = column.add(column.transpose(0, 1)?.mul(10)?)?;
    table.eval().wait()?;
    assert!(table.resident_bytes() > ByteSize::mib(128).0);
    let want = Array::from_fn(&[6000], |at| (at[0] % 7 + 10 * (5998 % 7)) as f64);
    want.assert_is(&table.select(1, 5998)?, 0.0, "a column");
    Ok(())
}
