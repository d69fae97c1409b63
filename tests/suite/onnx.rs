//! What the ONNX importer refuses, reads and dispatches, on models that are written here.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use coracle::{
    AttentionOptions, BoxFuture, ByteSize, ByteSource, DType, Device, DeviceChoice, Result, Tensor,
    nn::Module,
    onnx::Model,
    optim::{Optimizer, Sgd},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
    onnx::{FLOAT, INT64, InMemory, Proto, floats, graph, load, model, node, port, tensor},
};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(products_with_a_weight_of_bytes_are_exact);
    suite.add(&[], a_sequence_is_no_tensor);
    suite.add(&[], all_that_is_unsupported_is_listed_at_once);
    suite.add(&[], wrong_inputs_and_graphs_are_named);
    suite.add(&[], functions_without_an_end_are_refused);
    suite.add(&[], external_data_stays_in_the_folder);
    #[cfg(unix)]
    suite.add(&[], links_stay_in_the_folder);
    suite.add_on_both(a_large_mask_stores_no_scores);
    suite.add(&[], shapes_cost_no_dispatch);
    suite.add_on(Setup::BOTH, a_long_integer_never_wraps_silently);
    suite.add(&[], doubles_keep_all_bits);
    suite.add_on_both(patterns_cost_what_the_fused_ops_do);
    suite.add_on_both(weights_are_read_by_range_paged_and_trained);
}

fn of_floats(initializers: &[Proto], lines: &[&str]) -> Proto {
    let nodes: Vec<_> = lines.iter().map(|it| node(it)).collect();
    graph(&[port("x", FLOAT)], initializers, &nodes, &[port("y", FLOAT)])
}

fn run(model: &Model, x: &Tensor) -> Result<Tensor> {
    Ok(model.run(&[("x", x)]).wait()?.remove(0))
}

fn all_that_is_unsupported_is_listed_at_once() -> Outcome {
    let inner = Proto::default()
        .with(1, "then_branch")
        .int(20, 5)
        .with(6, graph(&[], &[], &[node("d = Det x")], &[]));
    let nodes = [
        node("a = Frobnicate x"),
        node("b = Relu a").attribute("slope", 1),
        node("c = Gelu b").with(7, "com.example"),
        node("e = If c").with(5, inner),
        node("f = Cast e").attribute("to", 17),
        node("g = LpNormalization f").attribute("p", 3),
        node("h = Elu g").attribute("alpha", 1),
        node("y = Resize h"),
    ];
    let file =
        model(10, &graph(&[port("x", FLOAT), port("text", 8)], &[], &nodes, &[port("y", FLOAT)]));
    let causes = [
        "op Frobnicate",
        "slope of Relu",
        "op com.example.Gelu",
        "op Det",
        "type float8e4m3fn",
        "p=3 of LpNormalization",
        "alpha, with that type, of Elu",
        "op Resize before opset 11",
        "type string",
    ];
    assert_refused(load(file, &Device::cpu()), &causes);
    assert_refused(
        load(model(99, &of_floats(&[], &["y = Relu x"])), &Device::cpu()),
        &["opset 99"],
    );
    Ok(())
}

fn functions_without_an_end_are_refused() -> Outcome {
    let with_functions = |callee: fn(usize) -> String| {
        let functions = (0..30).fold(Proto::default(), |all, at| {
            let [first, second] =
                ["b = {} a", "c = {} b"].map(|it| node(&it.replace("{}", &callee(at))));
            all.with(
                25,
                Proto::default()
                    .with(1, format!("F{at}"))
                    .with(4, "a")
                    .with(5, "c")
                    .with(7, first)
                    .with(7, second),
            )
        });
        load(
            [&model(18, &of_floats(&[], &["y = F0 x"])), functions.as_ref()].concat(),
            &Device::cpu(),
        )
    };
    let x = Tensor::from_vec(vec![3f32], [1], &Device::cpu())?;
    assert_eq!(run(&with_functions(|_| "Neg".into())?, &x)?.item::<f32>().wait()?, 3.0);
    assert_refused(with_functions(|_| "F0".into()), &["32 deep"]);
    let doubling = with_functions(|at| if at < 29 { format!("F{}", at + 1) } else { "Neg".into() });
    assert_refused(doubling, &["functions come to more than 32MiB"]);
    Ok(())
}

fn wrong_inputs_and_graphs_are_named() -> Outcome {
    let another = open(Setup::Cpu.options());
    let device = Device::cpu();
    let open = |initializers: &[Proto], lines: &[&str]| {
        load(model(17, &of_floats(initializers, lines)), &device)
    };
    assert_refused(open(&[], &["y = Add x z"]), &["\"z\"", "before any node makes it"]);
    assert_refused(open(&[], &["y = Add x"]), &["Add \"y\"", "lacks input 1"]);
    assert_refused(open(&[], &["y = Concat x"]), &["lacks the attribute axis"]);
    assert_refused(
        open(&[tensor("w", FLOAT, &[3]).with(9, [0; 8])], &["y = Add x w"]),
        &["tensor w", "12 bytes"],
    );
    assert_refused(load(b"<!doctype html>".into(), &device), &["no ONNX model"]);
    assert_refused(load(Vec::new(), &device), &["no ONNX graph"]);

    let (model, x) = (
        open(&[floats("w", &Array::random(&[3], 0))], &["y = Add x w"])?,
        Tensor::ones(2, DType::F32, &device)?,
    );
    assert_refused(run(&model, &x), &["Add \"y\"", "[2]", "[3]"]);
    assert_refused(run(&model, &x.to_dtype(DType::I32)?), &["takes x: float", "i32"]);
    assert_refused(run(&model, &x.to(&another)?), &["takes x: float"]);
    assert_refused(model.run(&[("z", &x)]).wait(), &["\"z\"", "x: float"]);
    assert_refused(model.run(&[("x", &x), ("x", &x)]).wait(), &["x: float"]);
    Ok(())
}

fn external_data_stays_in_the_folder() -> Outcome {
    let device = Device::cpu();
    let open = |location: &str, offset: &str| {
        let entry = |key, value| Proto::default().with(1, key).with(2, value);
        let weight = tensor("w", FLOAT, &[2]).int(14, 1).with(13, entry("location", location));
        let file =
            model(17, &of_floats(&[weight.with(13, entry("offset", offset))], &["y = Add x w"]));
        let data = Arc::new([&[0][..], &3f32.to_le_bytes(), &4f32.to_le_bytes()].concat());
        // Every place that could be meant has the data.
        let mut files = InMemory(
            [(format!("net/{location}"), data.clone() as _), ("net/data/w".into(), data as _)]
                .into(),
        );
        files.0.insert("net/model.onnx".into(), Arc::new(file));
        files.0.remove("net/gone");
        Model::load(&files, "net/model.onnx", &device).wait()
    };
    for location in ["data/w", "./data/w", "größe 1.bin"] {
        let sum = run(&open(location, "1")?, &Tensor::ones(2, DType::F32, &device)?)?;
        assert_eq!(sum.to_vec::<f32>().wait()?, [4.0, 5.0]);
    }
    for location in
        ["../w", "data/../../w", "/w", "C:w", "..\\w", "https://example.com/w", "", "./../w"]
    {
        assert_refused(open(location, "1"), &["not within the model's folder"]);
    }
    assert_refused(open("gone", "1"), &["gone", "missing"]);
    assert_refused(open("data/w", "2"), &["truncated"]);
    assert_refused(open("data/w", "18446744073709551615"), &["truncated"]);
    assert_refused(open("data/w", "-1"), &["offset", "no number"]);
    Ok(())
}

#[cfg(unix)]
fn links_stay_in_the_folder() -> Outcome {
    use std::{fs, os::unix::fs::symlink};

    use coracle::formats::SafeTensors;
    use coracle_native::Folder;

    let (device, top) = (Device::cpu(), tempfile::tempdir()?);
    let [blobs, snapshot] = ["blobs", "snapshot"].map(|it| top.path().join(it));
    [&blobs, &snapshot].into_iter().try_for_each(fs::create_dir)?;
    let location = Proto::default().with(1, "location").with(2, "data");
    let weight = tensor("w", FLOAT, &[2]).int(14, 1).with(13, location);
    let shard = SafeTensors::serialize(&[("w", &Tensor::arange(2, &device)?)], &Default::default())
        .wait()?;
    let files = [
        ("model.onnx", model(17, &of_floats(&[weight], &["y = Add x w"]))),
        ("model.safetensors.index.json", br#"{"weight_map": {"w": "data"}}"#.into()),
        ("data", shard),
    ];
    for (name, bytes) in files {
        fs::write(blobs.join(name), bytes)?;
        symlink(blobs.join(name), snapshot.join(name))?;
    }
    let folder = Folder::new(&snapshot);
    let open = || {
        [
            Model::load(&folder, "model.onnx", &device).wait().map(drop),
            SafeTensors::open_model(&folder).wait().map(drop),
        ]
    };
    open().into_iter().collect::<Result<()>>()?;

    fs::rename(blobs.join("data"), top.path().join("secret"))?;
    symlink("../secret", blobs.join("data"))?;
    open()
        .into_iter()
        .for_each(|it| assert_refused(it, &["secret", "not within the model's folder"]));
    Ok(())
}

fn a_large_mask_stores_no_scores(choice: DeviceChoice) -> Outcome {
    const TOKENS: usize = 256;
    let device = open(budgeted(choice, ByteSize::mib(64)));
    let causal = |at: &[usize]| if at[1] > at[0] { f64::NEG_INFINITY } else { 0.0 };
    let value = floats("", &Array::from_fn(&[TOKENS; 2], causal));
    let nodes = [
        node("m = Constant").with(5, Proto::default().with(1, "value").int(20, 4).with(5, value)),
        node("s = MatMul x k"),
        node("u = Add s m"),
        node("w = Softmax u"),
        node("y = MatMul w x"),
    ];
    let whole = graph(&[port("x", FLOAT), port("k", FLOAT)], &[], &nodes, &[port("y", FLOAT)]);
    let (model, x) =
        (load(model(17, &whole), &device)?, Array::random(&[1, 64, TOKENS, 4], 0).on(&device)?);
    let want =
        x.scaled_dot_product_attention(&x, &x, &AttentionOptions::causal_from(0).scale(1.0))?;
    let (want, before) = (Array::read(&want)?, device.stats().peak);
    want.assert_is(&model.run(&[("x", &x), ("k", &x.transpose(2, 3)?)]).wait()?[0], 0.0, "y");
    assert!(device.stats().peak - before < (64 * TOKENS * TOKENS) as u64);
    Ok(())
}

fn shapes_cost_no_dispatch() -> Outcome {
    let (device, order) =
        (open(Setup::Cpu.options()), tensor("order", INT64, &[2]).int(7, 1).int(7, 0));
    let lines =
        ["s = Shape x", "t = Gather s order", "u = Mul t t", "v = Div u t", "y = Reshape x v"];
    let model = load(model(17, &of_floats(&[order], &lines)), &device)?;
    for shape in [[2, 3], [1, 70_000]] {
        assert_eq!(
            run(&model, &Array::random(&shape, 0).on(&device)?)?.shape(),
            [shape[1], shape[0]]
        );
    }
    assert_eq!(device.stats().dispatches, 0);
    Ok(())
}

fn a_long_integer_never_wraps_silently(device: &Device) -> Outcome {
    let compute = |nodes: &[Proto], input: i64, x: &Tensor| {
        let model =
            load(model(17, &graph(&[port("x", input)], &[], nodes, &[port("y", INT64)])), device)?;
        run(&model, x)?.to_vec::<i64>().wait()
    };
    let (square, cast) = ([node("y = Mul x x")], [node("y = Cast x").attribute("to", INT64)]);
    for prepare in [|it: Tensor| Ok(it), |it: Tensor| it.add(0)] {
        let of = |it: i32| prepare(Tensor::from_slice(&[3, it], 2, device)?);
        assert_eq!(compute(&square, INT64, &of(46_340)?)?, [9, 2_147_395_600]);
        assert_eq!(compute(&square, INT64, &of(i32::MAX)?)?, [9, (1 << 62) - (1 << 32) + 1]);
        let long = prepare(Tensor::from_slice(&[(1i64 << 60) + 1], 1, device)?)?;
        assert_eq!(compute(&[node("y = Add x x")], INT64, &long)?, [(1 << 61) + 2]);
        assert_refused(compute(&cast, 6, &long), &["input x", "does not fit in int32"]);
        let unsigned =
            [node("u = Cast x").attribute("to", 13), node("y = Cast u").attribute("to", INT64)];
        assert_refused(compute(&unsigned, INT64, &of(-1)?), &["uint64", "63 bits"]);
        assert_refused(compute(&[node("y = Div x x")], INT64, &of(0)?), &["by zero"]);
        assert_refused(compute(&cast, 3, &of(128)?), &["input x", "does not fit in int8"]);
    }
    assert_eq!(
        compute(&cast, FLOAT, &Tensor::from_slice(&[2.2e9f32], 1, device)?)?,
        [2_200_000_000]
    );
    Ok(())
}

fn doubles_keep_all_bits() -> Outcome {
    const DOUBLE: i64 = 11;
    let (device, to) = (Device::cpu(), |line, element| node(line).attribute("to", element));
    let x = Tensor::from_slice(&[3f32], 1, &device)?;
    let doubles = |name, values: &[f64]| {
        let bytes: Vec<_> = values.iter().flat_map(|it| it.to_le_bytes()).collect();
        tensor(name, DOUBLE, &[values.len() as i64]).with(9, bytes)
    };
    let compute = |initializers: &[Proto], nodes: &[Proto], output| {
        let whole = graph(&[port("x", FLOAT)], initializers, nodes, &[port("y", output)]);
        run(&load(model(17, &whole), &device)?, &x)?.to_vec::<f64>().wait()
    };
    let constants = [doubles("a", &[1e10 + 1.0]), doubles("b", &[1e10])];
    let on_host = [node("d = Sub a b"), to("f = Cast d", FLOAT), node("y = Add x f")];
    assert_eq!(compute(&constants, &on_host, FLOAT)?, [4.0]);
    let on_device = [to("d = Cast x", DOUBLE), node("s = Add d a"), to("y = Cast s", FLOAT)];
    assert_eq!(compute(&constants, &on_device, FLOAT)?, [1e10]);
    assert_eq!(
        compute(&constants, &[to("d = Cast x", DOUBLE), node("y = Add d a")], DOUBLE)?,
        [1e10 + 4.0]
    );
    let weights = [doubles("w", &[0.1; 20_000])];
    assert_eq!(compute(&weights, &[node("y = Neg w")], DOUBLE)?, [-0.1; 20_000]);
    Ok(())
}

fn patterns_cost_what_the_fused_ops_do(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(64)));
    let number = |name, value| floats(name, &Array::from_fn(&[], |_| value));
    let ints = |name: &str, list: &[i64]| {
        list.iter().fold(Proto::default().with(1, name).int(20, 7), |it, &n| it.int(8, n))
    };
    let mean = |line| node(line).with(5, ints("axes", &[-1]));
    let mask =
        floats("mask", &Array::from_fn(&[6], |at| if at[0] < 4 { 0.0 } else { f64::NEG_INFINITY }));
    let nodes = [
        mean("m = ReduceMean x"),
        node("d = Sub x m"),
        node("p = Pow d two"),
        mean("v = ReduceMean p"),
        node("e = Add v eps"),
        node("r = Sqrt e"),
        node("n = Div d r"),
        node("k = Transpose n").with(5, ints("perm", &[0, 1, 3, 2])),
        node("s = MatMul n k"),
        node("t = Div s two"),
        node("b = Constant").with(5, Proto::default().with(1, "value").int(20, 4).with(5, mask)),
        node("u = Add t b"),
        node("w = Softmax u"),
        node("y = MatMul w n"),
    ];
    let whole = graph(
        &[port("x", FLOAT)],
        &[number("two", 2.0), number("eps", 0.25)],
        &nodes,
        &[port("y", FLOAT)],
    );
    let (model, x) =
        (load(model(17, &whole), &device)?, Array::random(&[2, 3, 6, 8], 0).on(&device)?);
    let cost = |result: Tensor| {
        let before = device.stats().dispatches;
        Array::read(&result).map(|it| (device.stats().dispatches - before, it.values))
    };
    let fused = || {
        let normal = x.layer_norm(8, None, None, 0.25)?;
        let seen = normal.narrow(2, 0, 4)?;
        normal.scaled_dot_product_attention(&seen, &seen, &AttentionOptions::default().scale(0.5))
    };
    assert_eq!(cost(run(&model, &x)?)?, cost(fused()?)?);
    Ok(())
}

struct Counted(Vec<u8>, AtomicU64);

impl ByteSource for Counted {
    fn name(&self) -> &str {
        "counted"
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        self.1.fetch_add(range.end - range.start, Relaxed);
        self.0.read(range)
    }
}

fn weights_are_read_by_range_paged_and_trained(choice: DeviceChoice) -> Outcome {
    let (budget, cpu) = (ByteSize::mib(2), Device::cpu());
    let device = open(budgeted(choice, budget));
    let weights =
        [[64, 8192], [8192, 64]].map(|it| Array::random(&it, it[0] as u64).map(|it| it / 32.0));
    let initializers = [floats("up", &weights[0]), floats("down", &weights[1])];
    let file = model(
        17,
        &of_floats(&initializers, &["a = MatMul x up", "b = Tanh a", "y = MatMul b down"]),
    );
    let file = Arc::new(Counted(file, AtomicU64::new(0)));
    let model =
        Model::load(&InMemory([("m".into(), file.clone() as _)].into()), "m", &device).wait()?;
    assert!(file.1.load(Relaxed) < 100_000 && file.size() > 2 * budget.0);

    let x = Array::random(&[3, 64], 1);
    assert!(!run(&model, &x.on(&device)?)?.requires_grad());
    model.requires_grad_(true);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(0.5))?;
    run(&model, &x.on(&device)?)?.square()?.sum((), false)?.backward()?;
    optimizer.step().wait()?;

    let [up, down] = weights.each_ref().map(|it| it.on(&cpu)?.with_grad());
    let (up, down) = (up?, down?);
    x.on(&cpu)?.matmul(&up)?.tanh()?.matmul(&down)?.square()?.sum((), false)?.backward()?;
    for (name, old) in [("up", up), ("down", down)] {
        let want = Array::read(&old.sub(old.grad().ok_or("it has no gradient")?.mul(0.5)?)?)?;
        want.assert_is(&model.state_dict()[name], 1e-5, name);
    }
    assert!(device.stats().peak <= budget.0);
    Ok(())
}

fn products_with_a_weight_of_bytes_are_exact(choice: DeviceChoice) -> Outcome {
    const INT32: i64 = 6;
    let device = open(budgeted(choice, ByteSize::mib(4)));
    // ONNX's numbers for uint8 and int8, each with the middle of its range.
    let [unsigned, signed] = [(2, 128.0), (3, 0.0)];
    let cases = [
        ([1, 1, 1], unsigned, signed),
        ([70, 301, 130], signed, unsigned),
        ([5, 64, 64], unsigned, unsigned),
    ];
    for ([rows, depth, columns], left, right) in cases {
        let bytes = |shape: &[usize], seed, middle: f64| {
            Array::random(shape, seed).map(|it| (it * 128.0).floor() + middle)
        };
        let (x, x_zero) = (bytes(&[2, rows, depth], 1, left.1), bytes(&[], 2, left.1));
        let (weight, zeros) = (bytes(&[depth, columns], 3, right.1), bytes(&[columns], 4, right.1));
        let stored = |name, element, array: &Array| {
            let shape: Vec<_> = array.shape.iter().map(|&it| it as i64).collect();
            tensor(name, element, &shape)
                .with(9, array.values.iter().map(|&it| it as i32 as u8).collect::<Vec<_>>())
        };
        let constants = [
            stored("w", right.0, &weight),
            stored("xz", left.0, &x_zero),
            stored("wz", right.0, &zeros),
        ];
        let whole = graph(
            &[port("x", left.0)],
            &constants,
            &[node("y = MatMulInteger x w xz wz")],
            &[port("y", INT32)],
        );
        let model = load(model(17, &whole), &device)?;
        let want = Array::from_fn(&[2, rows, columns], |at| {
            let term = |step| {
                (x.at(&[at[0], at[1], step]) - x_zero.values[0])
                    * (weight.at(&[step, at[2]]) - zeros.values[at[2]])
            };
            (0..depth).map(term).sum()
        });
        // The second run has what the first has prepared.
        for _ in 0..2 {
            want.assert_is(
                &run(&model, &x.tensor(DType::I32, &device)?)?,
                0.0,
                [rows, depth, columns],
            );
        }
    }
    Ok(())
}

fn a_sequence_is_no_tensor() -> Outcome {
    let device = Device::cpu();
    let x = Tensor::ones(3, DType::F32, &device)?;
    for (last, words) in [
        ("y = Add x s", ["Add", "input 1 must be a tensor"]),
        ("y = SequenceErase x", ["SequenceErase", "input 0 must be a sequence"]),
        ("y = Identity s", ["computes", "y: float"]),
    ] {
        let whole = graph(
            &[port("x", FLOAT)],
            &[],
            &[node("s = SplitToSequence x"), node(last)],
            &[port("y", FLOAT)],
        );
        assert_refused(run(&load(model(17, &whole), &device)?, &x), &words);
    }
    Ok(())
}
