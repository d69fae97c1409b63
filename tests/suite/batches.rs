//! Generators that run as one batch, with their keys and values in a pool of pages.

use std::{collections::BTreeMap, sync::Arc, thread};

use coracle::{
    BlockFormat, BoxFuture, ByteSize, ByteSource, DType, Device, DeviceChoice, MatmulPrecision,
    Result, Tensor,
    formats::Files,
    models::{Generator, LanguageModel, Sampling},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};
use futures::FutureExt;

use crate::{
    matrix_units::kernels,
    models::{greedy, load, steps, tokens_of},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::FUSED, sequences_join_leave_and_start_over);
    suite.add(&[], sequences_that_start_alike_share_their_pages);
    suite.add(&[], a_pool_serves_several_threads);
    suite.add(&[Need::Gpu], a_step_that_is_dropped_costs_the_others_no_token);
    suite.add_on_both(a_pool_larger_than_the_budget_is_paged);
    suite.add(&[], so_does_a_layer_of_a_large_model);
    suite.add(&[Need::Gpu], a_layer_takes_eight_dispatches_at_most);
}

/// Prompts with equal seeds start alike.
fn prompt(parts: &[(usize, u32)]) -> Vec<u32> {
    parts
        .iter()
        .flat_map(|&(len, seed)| {
            (0..len as u32).map(move |at| (at * at * 7 + at * seed + seed) % 250)
        })
        .collect()
}

/// Generators that must each give what they would alone on the CPU.
struct Batch {
    generators: Vec<Generator>,
    /// The rest of each reply, from its end.
    wanted: Vec<Vec<u32>>,
    plain: LanguageModel,
}

impl Batch {
    fn new(tiny: &Tiny, device: &Device, size: usize) -> Outcome<Self> {
        let generators = (0..size).map({
            let model = load(tiny, device)?;
            move |_| greedy(&model)
        });
        Ok(Self {
            generators: generators.collect(),
            wanted: vec![Vec::new(); size],
            plain: load(tiny, &Setup::Cpu.shared())?,
        })
    }

    /// Returns how many tokens of the prompt were cached.
    fn start(&mut self, at: usize, prompt: &[u32], count: usize) -> Result<usize> {
        let sampling = || Sampling::with_temperature((at % 3 / 2) as f64, at as u64)?.top_p(0.9);
        self.wanted[at] =
            tokens_of(&steps(&mut Generator::new(self.plain.clone(), sampling()?), prompt, count)?);
        self.wanted[at].reverse();
        self.generators[at].set_sampling(sampling()?);
        self.generators[at].start(prompt, count)
    }

    fn run(&mut self, members: std::ops::Range<usize>, count: usize) -> Result<()> {
        run(&mut self.generators[members.clone()], &mut self.wanted[members], count)
    }
}

fn run(generators: &mut [Generator], wanted: &mut [Vec<u32>], count: usize) -> Result<()> {
    for step in 0..count {
        assert_eq!(
            Generator::next_tokens(generators).wait()?,
            wanted.iter_mut().map(Vec::pop).collect::<Vec<_>>(),
            "step {step}"
        );
    }
    Ok(())
}

/// Long prompts that start alike, of which one starts over, for models that remember in other ways.
pub fn check_family(tiny: &Tiny, device: &Device) -> Outcome {
    let mut batch = Batch::new(tiny, device, 3)?;
    for (at, parts) in
        [&[(70, 4), (9, 5)][..], &[(70, 4), (54, 6)], &[(3, 2)]].into_iter().enumerate()
    {
        batch.start(at, &prompt(parts), 14)?;
    }
    [(2..3, 2), (0..3, 6), (1..2, 1)]
        .into_iter()
        .try_for_each(|(members, count)| batch.run(members, count))?;
    batch.start(0, &prompt(&[(40, 4), (30, 7)]), 3)?;
    Ok(batch.run(0..3, 5)?)
}

fn sequences_join_leave_and_start_over(device: &Device) -> Outcome {
    let mut batch = Batch::new(&Tiny::named("llama3"), device, 5)?;
    // They cross the ends of pages as they go, and the first two share one.
    for (at, parts) in
        [&[(70, 4), (9, 5)][..], &[(70, 4), (9, 6)], &[(3, 2)], &[(126, 3)], &[(60, 1)]]
            .into_iter()
            .enumerate()
    {
        batch.start(at, &prompt(parts), 20)?;
    }
    // One alone and two pools, which then become one.
    for (members, count) in [(4..5, 2), (0..2, 1), (2..4, 2), (0..5, 4), (2..3, 2), (0..5, 1)] {
        batch.run(members, count)?;
    }
    // It must not write to the page that its neighbour still reads.
    assert_eq!(batch.start(1, &prompt(&[(40, 4), (30, 7)]), 3)?, 0);
    assert_eq!(batch.start(4, &prompt(&[(40, 1), (30, 7)]), 3)?, 40);
    batch.run(0..5, 5)?;
    Ok(())
}

fn sequences_that_start_alike_share_their_pages() -> Outcome {
    let peak = |seeds: fn(u32) -> u32| -> Outcome<(u64, u64)> {
        let device = open(Setup::Cpu.options());
        let mut batch = Batch::new(&Tiny::named("llama3"), &device, 8)?;
        for at in 0..8 {
            batch.start(at, &prompt(&[(650, seeds(at as u32)), (at + 1, 9)]), 3)?;
        }
        batch.run(0..8, 3)?;
        Ok((device.stats().in_use, device.stats().peak))
    };
    let (alike, apart) = (peak(|_| 1)?, peak(|at| at + 1)?);
    // Ten pages are shared and each has one more, against eleven each. The prompts' work shrinks too.
    assert!(3 * alike.0 < apart.0 && 2 * alike.1 < apart.1, "{alike:?} and {apart:?}");
    Ok(())
}

fn a_pool_serves_several_threads() -> Outcome {
    let mut batch = Batch::new(&Tiny::named("llama3"), &Setup::Cpu.shared(), 5)?;
    (0..5).try_for_each(|at| batch.start(at, &prompt(&[(100, 1), (at, 2)]), 40).map(drop))?;
    batch.run(0..5, 1)?;
    thread::scope(|scope| {
        for (generators, wanted) in batch.generators.chunks_mut(2).zip(batch.wanted.chunks_mut(2)) {
            scope.spawn(move || run(generators, wanted, 35).unwrap());
        }
    });
    Ok(batch.run(0..5, 5)?)
}

fn a_step_that_is_dropped_costs_the_others_no_token() -> Outcome {
    let mut batch = Batch::new(&Tiny::named("llama3"), &open(Setup::GpuSoftware.options()), 5)?;
    (0..5).try_for_each(|at| batch.start(at, &prompt(&[(5 + at, 1)]), 9).map(drop))?;
    batch.run(0..5, 2)?;
    if let Some(tokens) = Generator::next_tokens(&mut batch.generators[..2]).now_or_never() {
        assert_eq!(tokens?, [batch.wanted[0].pop(), batch.wanted[1].pop()]);
    }
    [2..3, 3..5, 0..5].into_iter().try_for_each(|members| Ok(batch.run(members, 2)?))
}

fn a_pool_larger_than_the_budget_is_paged(choice: DeviceChoice) -> Outcome {
    let (mut tiny, budget) = (Tiny::large(), ByteSize::mib(3));
    tiny.config["max_position_embeddings"] = 2048.into();
    let device = open(budgeted(choice, budget));
    let mut batch = Batch::new(&tiny, &device, 3)?;
    (0..3)
        .try_for_each(|at| batch.start(at, &prompt(&[(350 + at, at as u32 + 1)]), 3).map(drop))?;
    batch.run(0..3, 3)?;
    assert!(device.stats().peak <= budget.0 && device.stats().paged_out > 0);
    Ok(())
}

fn a_layer_takes_eight_dispatches_at_most() -> Outcome {
    let devices =
        [false, true].map(|it| open(Setup::GpuHardware.options().webgpu_default_limits(it)));
    let for_step = |device: &Device, layers: usize, sequences: u32, len: usize| -> Outcome<u64> {
        let mut tiny = Tiny::named("llama3");
        tiny.config["num_hidden_layers"] = layers.into();
        let model = load(&tiny, device)?;
        device.set_matmul_precision(MatmulPrecision::Auto);
        let mut generators: Vec<_> = (0..sequences).map(|_| greedy(&model)).collect();
        for (seed, generator) in (0..).zip(&mut generators) {
            generator.start(&prompt(&[(len, 1), (seed as usize % 2, seed)]), 9)?;
        }
        let mut counts = Vec::new();
        for _ in 0..5 {
            Generator::next_tokens(&mut generators).wait()?;
            counts.push(device.stats().dispatches);
        }
        Ok(counts[4] - counts[3])
    };
    // A long context has its keys in parts, which one more dispatch merges.
    for (sequences, len) in [(1, 5), (1, 520), (32, 5), (32, 520)] {
        // With few bindings, the first norm stays a dispatch of its own.
        for (device, usual) in devices.iter().zip([6, 7]) {
            let each = for_step(device, 2, sequences, len)? - for_step(device, 1, sequences, len)?;
            assert!(
                each <= usual + u64::from(len > 256),
                "{each} for {sequences} sequences of {len}"
            );
        }
    }
    Ok(())
}

/// A Llama of zeros, which is never run. Its sizes are the width, that of the keys, and the inner one.
struct Hollow {
    layers: usize,
    sizes: [usize; 3],
    dtype: DType,
}

impl Files for Hollow {
    fn name(&self) -> &str {
        "zeros"
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        let [width, keys, inner] = self.sizes;
        let config = serde_json::json!({
            "model_type": "llama", "vocab_size": width, "hidden_size": width, "intermediate_size": inner, "tie_word_embeddings": true,
            "num_hidden_layers": self.layers, "num_attention_heads": 32, "num_key_value_heads": 32 * keys / width,
        });
        Box::pin(std::future::ready(Ok(
            (file == "config.json").then(|| Arc::new(config.to_string().into_bytes()) as _)
        )))
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        let ([width, keys, inner], zeros) =
            (self.sizes, Arc::new(vec![0u8; 2 * self.sizes[0] * self.sizes[2]]));
        let mut shapes =
            vec![("embed_tokens".into(), vec![width, width]), ("norm".into(), vec![width])];
        for layer in 0..self.layers {
            let own: [(_, &[usize]); 9] = [
                ("input_layernorm", &[width]),
                ("post_attention_layernorm", &[width]),
                ("self_attn.q_proj", &[width, width]),
                ("self_attn.k_proj", &[keys, width]),
                ("self_attn.v_proj", &[keys, width]),
                ("self_attn.o_proj", &[width, width]),
                ("mlp.gate_proj", &[inner, width]),
                ("mlp.up_proj", &[inner, width]),
                ("mlp.down_proj", &[width, inner]),
            ];
            shapes.extend(
                own.map(|(name, shape)| (format!("layers.{layer}.{name}"), shape.to_vec())),
            );
        }
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let dtype = if shape.len() == 1 { DType::F32 } else { self.dtype };
            Ok((
                format!("model.{name}.weight"),
                Tensor::from_source(zeros.clone(), 0, shape, dtype, device)?,
            ))
        };
        Some(shapes.into_iter().map(tensor).collect())
    }
}

/// How work is lowered depends on its sizes. These are those of TinyLlama, Llama 3.2 1B and Llama 3.1 8B.
fn so_does_a_layer_of_a_large_model() -> Outcome {
    for sizes in [[2048, 256, 5632], [2048, 512, 8192], [4096, 1024, 14_336]] {
        for (dtype, batch) in [
            (DType::BF16, 1),
            (DType::Quantised(BlockFormat::Q4_0), 1),
            (DType::Quantised(BlockFormat::Q4K), 32),
        ] {
            let first_step = |layers| {
                kernels(|on| {
                    let model = LanguageModel::load(&Hollow { layers, sizes, dtype }, on).wait()?;
                    let tokens = Tensor::from_vec(vec![1; batch], [batch, 1], on)?;
                    model.forward(&tokens, &mut model.new_cache(batch)?).wait()
                })
            };
            let (shallow, deep) = (first_step(2)?, first_step(3)?);
            // Only a first step has the dispatch that fills a layer's new cache with zeros.
            let each = deep.len() - shallow.len() - 1;
            assert!(each <= 8, "{batch} sequences of {sizes:?} in {dtype}: {deep:?}");
        }
    }
    Ok(())
}
