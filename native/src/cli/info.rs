//! `coracle info`

use crate::Wait;
use anyhow::{Result, ensure};
use coracle::{ByteSize, DeviceKind, models::LanguageModel};
use serde_json::json;

use crate::cli::{
    arguments::Info,
    devices::Devices,
    output::{device_json, print_line},
    rates::{bytes, product_time, upload_time},
    setup,
};

const USUAL_CONTEXT: usize = 2048;
/// The rows with which the products of a prompt are timed.
const PROMPT_ROWS: usize = 128;

/// In bytes.
struct Needs {
    weights: u64,
    cache: u64,
    /// The weights that a token multiplies. Of an embedding that is not also the head, it reads one row.
    multiplied: u64,
    /// Those of the blocks, which every token of a prompt multiplies.
    blocks: u64,
    /// Of the cache and of what a token multiplies, what does not stay on the device.
    streamed: u64,
    resident: u64,
    /// What each chunk of a prompt streams, which takes all experts.
    overflow: u64,
}

impl Needs {
    fn of(model: &LanguageModel, tokens: usize) -> Result<Self> {
        let (all, device) = (model.weights(), model.device());
        let is_table = |name: &str| !name.split('.').any(|it| it.parse::<usize>().is_ok());
        let tables: Vec<_> = all
            .iter()
            .filter(|(name, it)| is_table(name) && it.ndim() == 2)
            .map(|it| bytes(it.1))
            .collect();
        let weights = all.values().map(bytes).sum::<u64>();
        let blocks = weights - tables.iter().sum::<u64>();
        let multiplied = blocks + tables.iter().max().unwrap_or(&0);
        let cache = model.new_cache(1)?.bytes_for(tokens);
        // The CPU computes on weights where they lie.
        let (stats, wanted) = (
            device.stats(),
            cache + if device.info().kind == DeviceKind::Cpu { 0 } else { multiplied },
        );
        let room = stats.budget.map_or(u64::MAX, |it| it.saturating_sub(stats.allocated));
        // What streams needs two slots, which are small beside a large budget.
        let slots = (room / 32).max(ByteSize::mib(8).0).min(room / 3);
        let overflow = if wanted <= room { 0 } else { wanted - (room - slots) };
        // Experts are the first to go. All are taken to be equally likely, and a model that has favourites streams less.
        let (experts, share) = model.expert_bytes().unwrap_or((0, 1.0));
        let unchosen = |bytes: u64| (bytes as f64 * (1.0 - share)) as u64;
        Ok(Self {
            weights,
            cache,
            multiplied: multiplied - unchosen(experts),
            blocks: blocks - unchosen(experts),
            streamed: overflow - unchosen(overflow.min(experts)),
            resident: multiplied + cache - overflow,
            overflow,
        })
    }
}

pub fn run(arguments: &Info, devices: &Devices<'_>, json: bool) -> Result<()> {
    ensure!(arguments.device.device.len() == 1, "this command takes one device");
    let device = devices.first();
    let files = setup::quantised(setup::hub().open(&arguments.model)?, arguments.quantize)?;
    let model = LanguageModel::load(&files, device).wait()?;
    let tokens = arguments.context.unwrap_or(USUAL_CONTEXT).min(model.context_len());
    let Needs { weights, cache, multiplied, blocks, streamed, resident, overflow } =
        Needs::of(&model, tokens)?;
    let budget = device.stats().budget;
    // This much can be said even if the budget is too small to measure in.
    if !json {
        let [weights, cache, resident, streamed] =
            [weights, cache, resident, streamed].map(ByteSize);
        let budget = budget.map_or("no limit".into(), |it| ByteSize(it).to_string());
        print_line(format!(
            "weights   {weights}\n\
             KV cache  {cache} for {tokens} tokens, of at most {}\n\
             budget    {budget}\n\
             resident  {resident}\n\
             streamed  {streamed} in each pass",
            model.context_len()
        ))?;
        if let Some((all, share)) = model.expert_bytes() {
            let [all, taken] = [all, (all as f64 * share) as u64].map(ByteSize);
            print_line(format!("experts   {all} of the weights, of which a token takes {taken}"))?;
        }
    }

    let (upload, product) = (upload_time(device)?, product_time(&model, 1, device)?);
    let on_cpu =
        devices.helper_for(&model)?.map(|cpu| product_time(&model, 1, &cpu)).transpose()?;
    let uses_cpu = on_cpu.is_some_and(|it| it < upload + product);
    let for_missing = on_cpu.filter(|_| uses_cpu).unwrap_or(upload + product);
    let decode = ((multiplied + cache).saturating_sub(streamed) as f64 * product
        + streamed as f64 * for_missing)
        .recip();
    let for_token = blocks as f64 * product_time(&model, PROMPT_ROWS, device)? / PROMPT_ROWS as f64;
    let prefill = (for_token + overflow as f64 * upload / model.prompt_chunk_len() as f64).recip();

    let rate = |time: f64| (time > 0.0).then(|| time.recip());
    if json {
        return print_line(json!({
            "model": arguments.model,
            "device": device_json(device.info()),
            "budget": budget,
            "weights": weights,
            "context": tokens,
            "cache": cache,
            "resident": resident,
            "streamed": streamed,
            "uses_cpu": uses_cpu,
            "bytes_per_s": { "products": rate(product), "uploads": rate(upload), "cpu_products": on_cpu.and_then(rate) },
            "prefill_tokens_per_s": prefill,
            "decode_tokens_per_s": decode,
        }));
    }
    let helper = if uses_cpu { ", which computes the streamed part on the CPU" } else { "" };
    let rates =
        [("products", Some(product)), ("uploads", Some(upload)), ("the CPU's products", on_cpu)];
    let rates = rates
        .iter()
        .filter_map(|(name, time)| Some(format!("{name} at {:.2} GB/s", rate((*time)?)? / 1e9)));
    print_line(format!(
        "measured  {}\n\
         expect    up to {prefill:.0} tokens/s for a prompt, and {decode:.1} for a reply{helper}",
        rates.collect::<Vec<_>>().join(", ")
    ))
}
