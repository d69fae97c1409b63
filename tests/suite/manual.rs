//! The manual's Rust, word for word, with what it needs around it.

use std::{fs, path::Path, process::Command};

use coracle::{
    ByteSize, Checkpoint, ClassOptions, ConvOptions, CustomOp, DType, Device, DeviceChoice,
    NewAxis, PoolOptions, Rest, Result, Tensor, autocast,
    autograd::{Backward, checkpoint, grad, hessian, no_grad},
    compile, cond,
    data::{DataLoader, TensorDataset},
    for_loop,
    geometric::{Aggregation, SearchOptions, knn_graph},
    linalg,
    nn::{Layer, Linear, Module},
    onnx::Model,
    optim::{AdamW, GradScaler, Optimizer, Sgd},
    step, wgpu,
};
use coracle_native::{Folder, Wait, load_checkpoint, native_options, save_checkpoint};
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, onnx_python},
    manual,
    onnx::{self, FLOAT, floats, graph, node, port},
};

use crate::app::{App, WIDTH};

pub fn register(suite: &mut Suite) {
    suite.add(&[], all_of_its_rust_is_here);
    suite.add(&[], its_links_lead_somewhere);
    suite.add(&[Need::Onnx], its_scripts_compile);
    suite.add(&[], whole_programs);
    suite.add(&[], first_classifier::learns);
    suite.add(&[], training);
    suite.add(&[], spellings);
    suite.add(&[Need::Gpu], custom_ops_and_control_flow);
    suite.add(&[Need::Gpu], custom_gradient);
    suite.add(&[], graphs);
    suite.add(&[], onnx_models);
    suite.add(&[Need::Gpu], in_an_app);
    suite.add(&[], science);
}

fn all_of_its_rust_is_here() -> Outcome {
    // rustfmt breaks lines by their depth.
    let squeezed = |it: &str| it.replace(|it: char| it.is_whitespace() || it == ',', "");
    let (here, blocks) = (squeezed(include_str!("manual.rs")), manual::blocks());
    let spellings = manual::text("docs/from-pytorch.md").replace("\\|", "|");
    let cells = spellings.lines().filter_map(|it| it.strip_prefix("| `")?.split(" | ").nth(1));
    let calls = cells.flat_map(|it| it.split('`').skip(1).step_by(2)).filter(|it| it.contains('('));
    let rust =
        blocks.iter().filter(|(kind, _)| kind == "rust").flat_map(|(_, it)| it.split("\n\n"));
    let (found, missing): (Vec<_>, Vec<_>) =
        rust.chain(calls).partition(|it| here.contains(&squeezed(it)));
    assert_eq!(missing, [""; 0]);
    assert!(found.len() > 30);
    let has_test = |kind: &str| ["rust", "js", "html", "python", "bash"].contains(&kind);
    assert_eq!(blocks.iter().find(|(kind, _)| !has_test(kind)), None);
    Ok(())
}

fn its_links_lead_somewhere() -> Outcome {
    let anchor = |title: &str| title.to_lowercase().replace(' ', "-").replace(['`', ',', ':'], "");
    for (page, text) in manual::pages() {
        for link in text
            .split("](")
            .skip(1)
            .filter_map(|it| it.split(')').next())
            .filter(|it| !it.starts_with("https:"))
        {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let path = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = |path: &Path| {
                manual::text(path)
                    .lines()
                    .filter_map(|it| it.split_once("# "))
                    .any(|(_, it)| anchor(it) == wanted)
            };
            assert!(
                path.is_file() && (wanted.is_empty() || has_heading(&path)),
                "{}: {link}",
                page.display()
            );
        }
    }
    Ok(())
}

/// Only `--full` runs the scripts, so this checks their syntax.
fn its_scripts_compile() -> Outcome {
    for (kind, code) in manual::blocks() {
        let (program, flags) = match &*kind {
            "python" => (onnx_python(), ["-c", "import ast, sys; ast.parse(sys.argv[1])"]),
            "bash" if cfg!(unix) => ("bash".into(), ["-n", "-c"]),
            _ => continue,
        };
        assert!(Command::new(program).args(flags).arg(&code).status()?.success(), "{code}");
    }
    Ok(())
}

mod readme {
    use coracle::{Device, Result, Tensor};
    use coracle_native::Wait;

    fn main() -> Result<()> {
        let device = Device::auto().wait()?;
        let a = Tensor::from_slice(&[1f32, 2., 3., 4., 5., 6.], [2, 3], &device)?;
        let product = a.matmul(&a.reshape([3, 2])?)?;
        assert_eq!(product.to_vec::<f32>().wait()?, [22., 28., 49., 64.]);
        Ok(())
    }

    pub const MAIN: fn() -> Result<()> = main;
}

mod first_project {
    use coracle::{
        Checkpoint, Device, DeviceChoice, Reduction, Result, Tensor,
        nn::{Layer, Linear, Module},
        optim::{Optimizer, Sgd},
    };
    use coracle_native::{Wait, native_options, save_checkpoint};

    fn main() -> Result<()> {
        let device = Device::open(native_options(DeviceChoice::Auto)).wait()?;
        let x = Tensor::randn([256, 1], &device)?;
        let y = x.mul(3)?.add(2)?;

        let line = Linear::new(1, 1, &device)?;
        let mut optimizer = Optimizer::new(line.parameters(), Sgd::new(0.2))?;
        for _ in 0..30 {
            optimizer.zero_grad();
            line.forward(&x)?.mse_loss(&y, Reduction::Mean)?.backward()?;
            optimizer.step().wait()?;
        }

        let at_ten = line.forward(&Tensor::from_slice(&[10f32], [1, 1], &device)?)?;
        println!("3 * 10 + 2 = {:.2}, learnt on {}", at_ten.item::<f32>().wait()?, device.info());
        save_checkpoint(std::env::temp_dir().join("line.safetensors"), &Checkpoint::of(&line))
    }

    pub const MAIN: fn() -> Result<()> = main;
}

mod first_classifier {
    use coracle::{
        Checkpoint, DType, Device, DeviceChoice, Result, Tensor,
        autograd::no_grad,
        data::{DataLoader, TensorDataset},
        nn::{Layer, Linear, Module},
        optim::{AdamW, Optimizer},
    };
    use coracle_native::{Wait, load_checkpoint, native_options, save_checkpoint};

    #[derive(Module)]
    struct Classifier {
        hidden: Linear,
        output: Linear,
    }

    impl Classifier {
        fn new(device: &Device) -> Result<Self> {
            Ok(Self { hidden: Linear::new(2, 32, device)?, output: Linear::new(32, 2, device)? })
        }
    }

    impl Layer for Classifier {
        fn forward(&self, x: &Tensor) -> Result<Tensor> {
            self.output.forward(&self.hidden.forward(x)?.relu()?)
        }
    }

    /// Random points, labelled 1 if their two coordinates have the same sign, and 0 if not.
    fn examples(count: usize, device: &Device) -> Result<(Tensor, Tensor)> {
        let points = Tensor::randn([count, 2], device)?;
        let labels = points.prod(1, false)?.gt(0)?.to_dtype(DType::I32)?;
        Ok((points, labels))
    }

    /// The share of new points that the classifier labels correctly.
    fn accuracy(classifier: &Classifier, device: &Device) -> Result<f32> {
        let (points, labels) = examples(256, device)?;
        let guesses = no_grad(|| classifier.forward(&points))?.argmax(1, false)?;
        guesses.eq(&labels)?.to_dtype(DType::F32)?.mean((), false)?.item::<f32>().wait()
    }

    fn main() -> Result<()> {
        let device = Device::open(native_options(DeviceChoice::Auto)).wait()?;
        let (points, labels) = examples(1024, &device)?;
        let dataset = TensorDataset::new([&points, &labels]).wait()?;
        let loader = DataLoader::new(dataset, 64)?.shuffle(0);

        let classifier = Classifier::new(&device)?;
        let mut optimizer = Optimizer::new(classifier.parameters(), AdamW::new(1e-2))?;
        for epoch in 0..10 {
            let mut total = 0f32;
            for batch in loader.epoch(epoch) {
                let [points, labels] = batch?;
                optimizer.zero_grad();
                let loss = classifier.forward(&points)?.cross_entropy(&labels)?;
                loss.backward()?;
                optimizer.step().wait()?;
                total += loss.item::<f32>().wait()?;
            }
            println!("epoch {epoch}: loss {:.3}", total / loader.batches() as f32);
        }

        let path = std::env::temp_dir().join("classifier.safetensors");
        save_checkpoint(&path, &Checkpoint::of(&classifier))?;
        let restored = Classifier::new(&device)?;
        restored.load_state_dict(&load_checkpoint(&path, &device)?.state_dict())?;
        println!("accuracy {:.2}", accuracy(&restored, &device)?);
        Ok(())
    }

    pub fn learns() -> super::Outcome {
        main()?;
        let (device, path) = (Device::cpu(), std::env::temp_dir().join("classifier.safetensors"));
        let saved = Classifier::new(&device)?;
        saved.load_state_dict(&load_checkpoint(&path, &device)?.state_dict())?;
        assert!(accuracy(&saved, &device)? > 0.9);
        drop(saved);
        Ok(std::fs::remove_file(path)?)
    }
}

fn whole_programs() -> Outcome {
    readme::MAIN()?;
    first_project::MAIN()?;
    let options = native_options(DeviceChoice::Auto).gpu_memory(ByteSize::mib(128));
    let device = Device::open(options).wait()?;

    let saved = std::env::temp_dir().join("line.safetensors");
    Array::from_fn(&[1, 1], |_| 3.0).assert_is(
        &load_checkpoint(&saved, &device)?.state_dict()["weight"],
        1e-3,
        "slope",
    );
    Ok(fs::remove_file(saved)?)
}

#[derive(Module)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Layer for Network {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.output.forward(&self.hidden.forward(x)?.relu()?)
    }
}

fn training() -> Outcome {
    let (device, folder) = (open(Setup::Cpu.options()), tempfile::tempdir()?);
    let network =
        Network { hidden: Linear::new(3, 8, &device)?, output: Linear::new(8, 4, &device)? };
    let (inputs, labels) = (Tensor::randn([4, 3], &device)?, Tensor::arange(4, &device)?);
    let loader = DataLoader::new(TensorDataset::new([&inputs, &labels]).wait()?, 2)?;
    let before = network.forward(&inputs)?.cross_entropy(&labels)?.item::<f32>().wait()?;

    let mut optimizer = Optimizer::new(network.parameters(), AdamW::new(1e-3))?;
    for batch in loader.epoch(0) {
        let [inputs, labels] = batch?;
        optimizer.zero_grad();
        let loss = network.forward(&inputs)?.cross_entropy(&labels)?;
        loss.backward()?;
        optimizer.step().wait()?;
        println!("{}", loss.item::<f32>().wait()?);
    }

    optimizer.zero_grad();

    let mut scaler = GradScaler::default();
    let loss = autocast(DType::F16, || network.forward(&inputs)?.cross_entropy(&labels))?;
    scaler.scale(&loss)?.backward()?;
    scaler.step(&mut optimizer).wait()?;
    optimizer.zero_grad();

    let path = &folder.path().join("checkpoint.safetensors");
    save_checkpoint(path, &Checkpoint::of_training(&network, &optimizer)?)?;
    load_checkpoint(path, &device)?.resume(&network, &mut optimizer)?;

    let (model, images) = (network, inputs);
    let compiled = async {
        let mut train = compile(|inputs| {
            let loss = model.forward(&inputs[0])?.cross_entropy(&inputs[1])?;
            loss.backward()?;
            Ok(vec![loss])
        })
        .with_state(&model);
        let loss = train.step(&mut optimizer, &[&images, &labels]).await?;

        let mut running = None;
        for _ in 0..3 {
            let results = train.step(&mut optimizer, &[&images, &labels]).await?;
            if let Some(earlier) = running.replace(results[0].read_later().await?) {
                println!("loss {}", earlier.item::<f32>().await?);
            }
        }

        let rows = Tensor::arange(3, &device)?.reshape([3, 1])?.split(1, 0)?;
        let mut cache = Tensor::zeros([4, 1], DType::I32, &device)?;
        let mut append = compile(|inputs| {
            let [cache, row, position] = inputs else { unreachable!() };
            Ok(vec![cache.slice_scatter_at(row, 0, position)?])
        });
        for (position, row) in (0..).zip(rows) {
            cache = append.call_with(vec![cache, row], &[position.into()]).await?.remove(0);
        }
        assert_eq!(cache.to_vec::<i32>().await?, [0, 1, 2, 0]);

        loss[0].item::<f32>().await
    };
    assert!(compiled.wait()? < before);
    Ok(())
}

fn spellings() -> Outcome {
    let device = Device::cpu();
    device.manual_seed(1);
    let (x, w) = (Tensor::randn([2, 3, 4, 4], &device)?, Tensor::randn([5, 3, 3, 3], &device)?);
    let (t, indices) =
        (Tensor::zeros([2, 4, 4], DType::I32, &device)?, Tensor::arange(2, &device)?);
    let (c, a, b, dim) = (x.gt(0)?, &x, Tensor::ones(5, DType::F32, &device)?, 1);
    let results: [(Result<Tensor>, &[usize]); 10] = [
        (x.sum((), false), &[]),
        (x.sum([0, 2], true), &[1, 3, 1, 4]),
        (x.i((1..3, NewAxis, Rest, step(.., 2))), &[1, 1, 3, 4, 2]),
        (x.i((.., &indices)), &[2, 2, 4, 4]),
        (x.max_dim(dim, false).map(|it| it.0), &[2, 4, 4]),
        (x.gelu_tanh(), x.shape()),
        (x.conv2d(&w, Some(&b), &ConvOptions::default().padding(1)), &[2, 5, 4, 4]),
        (x.max_pool2d(&PoolOptions::new(2)), &[2, 3, 2, 2]),
        (x.cross_entropy_with(&t, &ClassOptions::default().label_smoothing(0.1)), &[]),
        (Tensor::arange_by(2, 9, 3, &device), &[3]),
    ];
    for (result, shape) in results {
        assert_eq!(result?.shape(), shape);
    }
    let b = 0;
    assert_eq!(c.where_cond(a, b)?.shape(), x.shape());

    let (x, f) = (Tensor::full((), 3, DType::F32, &device)?, Tensor::square);
    let x = x.with_grad()?;
    assert!(!no_grad(|| f(&x))?.requires_grad());
    let [y] = checkpoint(|| Ok([f(&x)?]))?;
    assert_eq!(grad(&y, &[&x])?[0].item::<f32>().wait()?, 6.0);
    let (y, weights) = (f(&x)?, x.detach());
    assert!(Backward::of(&y)?.create_graph().grad(&[&x])?[0].requires_grad());
    Backward::of(&y)?.retain_graph().accumulate()?;
    Backward::weighted(&[(&y, &weights)])?.accumulate()?;
    assert_eq!(x.grad().ok_or("it has no gradient")?.item::<f32>().wait()?, 6.0 + 18.0);

    let module = Linear::new(1, 1, &device)?;
    let parameter = &module.parameters()[0];
    parameter.set_requires_grad(false);
    module.requires_grad_(false);
    assert!(!module.forward(&weights.unsqueeze(0)?)?.requires_grad());
    Ok(())
}

fn custom_ops_and_control_flow() -> Outcome {
    let device = Setup::GpuSoftware.shared();
    let (x, block) = (Tensor::from_slice(&[4f32, -1.], 2, &device)?, Linear::new(2, 2, &device)?);
    let wgsl = "fn element(index: u32) -> f32 { return row(index + 1) - row(index); }";
    let steps = CustomOp::new("steps", wgsl)
        .input("row", DType::F32, 1)
        .shape(|items| Ok(vec![items[0][0].saturating_sub(1)]));
    let y = steps.apply(&[&x])?;

    assert_eq!(y.to_vec::<f32>().wait()?, [-5.0]);

    let state = x.clone();
    {
        let x = x.select(0, 0)?;
        let [y] = cond(&x.gt(0)?, || Ok([x.sqrt()?]), || Ok([x.mul(3)?]))?;
        let [state] = for_loop(10, |[state]| Ok([block.forward(&state)?]), [state])?;

        assert_eq!((y.item::<f32>().wait()?, state.shape()), (2.0, &[2][..]));
    }
    Ok(())
}

fn custom_gradient() -> Outcome {
    let wgsl = "fn element(index: u32) -> f32 { return x(0) * x(0); }";
    let square = CustomOp::new("square", wgsl)
        .input("x", DType::F32, 0)
        .gradient(|given| Ok(vec![Some(given.grad.mul(&given.inputs[0])?.mul(2)?)]))
        .cpu(|item, result: &mut [f32]| {
            result[0] = item.input::<f32>(0)?[0].powi(2);
            Ok(())
        });

    for device in [Device::cpu(), Setup::GpuSoftware.shared()] {
        let x = Tensor::from_slice(&[3f32, -2.], 2, &device)?.with_grad()?;
        let y = square.apply(&[&x])?;
        assert_eq!(y.to_vec::<f32>().wait()?, [9., 4.]);
        assert_eq!(grad(&y.sum((), false)?, &[&x])?[0].to_vec::<f32>().wait()?, [6., -4.]);
    }
    Ok(())
}

fn graphs() -> Outcome {
    let device = Device::cpu();
    let points = Tensor::from_slice(&[0f32, 1., 3., 7.], [4, 1], &device)?;
    let edges = knn_graph(&points, 1, &SearchOptions::default())?.edges()?;
    let received = edges.propagate(&points, None, Aggregation::Sum)?;
    assert_eq!(received.to_vec::<f32>().wait()?, [1., 0., 1., 3.]);
    Ok(())
}

fn onnx_models() -> Outcome {
    let (device, temporary) = (Device::cpu(), tempfile::tempdir()?);
    let (folder, weight) =
        (temporary.path(), floats("w", &Array::from_fn(&[2, 2], |at| at[1] as f64)));
    let nodes = [node("logits = MatMul images w")];
    let file = onnx::model(
        17,
        &graph(&[port("images", FLOAT)], &[weight], &nodes, &[port("logits", FLOAT)]),
    );
    fs::write(folder.join("classifier.onnx"), file)?;
    let (images, labels) =
        (Tensor::ones([1, 2], DType::F32, &device)?, Tensor::arange(1, &device)?);

    let model = Model::load(&Folder::new(folder), "classifier.onnx", &device).wait()?;
    let outputs = model.run(&[("images", &images)]).wait()?;
    let classes = outputs[0].argmax(-1, false)?.to_vec::<i32>().wait()?;

    assert_eq!(classes, [1]);

    model.requires_grad_(true);
    let mut optimizer = Optimizer::new(model.parameters(), Sgd::new(1e-3))?;
    let outputs = model.run(&[("images", &images)]).wait()?;
    outputs[0].cross_entropy(&labels)?.backward()?;
    optimizer.step().wait()?;

    assert!(model.state_dict()["w"].to_vec::<f32>().wait()?[0] > 0.0);
    Ok(())
}

fn in_an_app() -> Outcome {
    let app = App::with(wgpu::Limits::default())?;
    let (gpu, queue, options) = (app.gpu.clone(), app.queue.clone(), Setup::GpuSoftware.options());
    // The sine moves each point to the centre of its pixel.
    let pixels = [5, 40, 60];
    let centres = pixels.map(|pixel| (2 * pixel + 1) as f32 / WIDTH as f32 - 1.0);
    let starts = centres.map(|x| [x.asin(), 0.0]);
    let (buffer, count) =
        (app.buffer(starts.as_flattened(), wgpu::BufferUsages::STORAGE), pixels.len());

    let lit = app.draw(count, |pass| {
        let bound = async {
            let device = Device::from_wgpu(&gpu, &queue, &options).await?;
            let points = Tensor::from_wgpu_buffer(&buffer, [count, 2], DType::F32, &device)?;
            let moved = points.sin()?.to_wgpu_buffer().await?;
            pass.set_vertex_buffer(0, moved.slice(..));

            Ok(moved)
        };
        bound.wait()
    })?;
    assert_eq!(lit, pixels);
    Ok(())
}

fn science() -> Outcome {
    let device = Device::cpu();
    let a = Tensor::from_slice(&[4f64, 1., 1., 3.], [2, 2], &device)?;
    let x = linalg::solve(&a, &Tensor::ones(2, DType::F64, &device)?)?;
    let curvature = hessian(|x| x.dot(&a.mv(x)?), &x)?;
    assert_eq!(curvature.to_text().wait()?, "tensor([[8., 2.],\n        [2., 6.]], dtype=f64)");
    Ok(())
}
