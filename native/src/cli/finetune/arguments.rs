//! The flags of `coracle finetune`.

use std::path::PathBuf;

use clap::{Args, builder::PossibleValuesParser};
use coracle::BlockFormat;

use super::data::PARTS;
use crate::cli::arguments::{Placement, at_least_one, block_format};

#[derive(Args)]
pub struct Finetune {
    /// A hub id (owner/name:Q4_K_M picks a GGUF file), a folder with config.json, or a .gguf file
    pub model: String,
    /// Quantise the frozen weights under a LoRA adapter; that is done once, into a cached file
    #[arg(long, value_name = "FORMAT", value_parser = block_format(), ignore_case = true)]
    pub quantize: Option<BlockFormat>,
    /// Compute matrix products in 16 bits, with f32 master weights; f16 also scales the loss
    #[arg(long, value_name = "DTYPE", value_parser = PossibleValuesParser::new(["f16", "bf16"]))]
    pub mixed_precision: Option<String>,
    /// Plain text, or records in JSONL, JSON, CSV or Parquet, perhaps gzipped; - is standard input
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// Take a column or key for a part of each record, as in prompt=Question; may be repeated
    #[arg(long, value_name = "PART=NAME", value_parser = part_and_column)]
    pub column: Vec<(String, String)>,
    /// Join each prompt and its completion as they are, without the chat template
    #[arg(long)]
    pub raw: bool,
    /// Show one example as the model will see it, and train nothing
    #[arg(long, conflicts_with = "resume")]
    pub dry_run: bool,
    /// Data that is not trained on, whose loss is measured at each checkpoint
    #[arg(long, value_name = "FILE")]
    pub validation: Option<PathBuf>,
    /// Set this share of --data aside for that, such as 0.1
    #[arg(long, value_name = "SHARE", value_parser = share, conflicts_with = "validation")]
    pub validation_share: Option<f64>,
    /// The folder for the model or adapter, the checkpoint and the TensorBoard logs
    #[arg(
        long,
        value_name = "DIR",
        required_unless_present = "dry_run",
        default_value = ".",
        hide_default_value = true
    )]
    pub out: PathBuf,
    /// The step to stop after; a resumed run counts the steps before it too
    #[arg(long, value_name = "N", value_parser = at_least_one(), required_unless_present_any = ["epochs", "dry_run"])]
    pub steps: Option<usize>,
    /// Stop after so many passes over the data
    #[arg(long, value_name = "E", value_parser = positive, conflicts_with = "steps")]
    pub epochs: Option<f64>,
    /// Train a LoRA adapter of this rank, in place of every weight
    #[arg(long, value_name = "R", value_parser = at_least_one())]
    pub lora_rank: Option<usize>,
    /// The adapter's change is scaled by this over its rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = positive)]
    pub lora_alpha: Option<f64>,
    /// The share of the adapter's inputs that training drops [default: 0]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    pub lora_dropout: Option<f64>,
    /// The layers to adapt, such as q_proj,v_proj [default: all linear layers of the blocks]
    #[arg(long, value_name = "NAMES")]
    pub lora_targets: Option<String>,
    /// Put several short examples in each row of a batch; they do not see each other
    #[arg(long)]
    pub pack: bool,
    /// The examples in one step, over all ranks [default: 4]
    #[arg(long, value_name = "B", value_parser = at_least_one())]
    pub batch_size: Option<usize>,
    /// The most tokens in an example [default: 256, or the model's context]
    #[arg(long, value_name = "L", value_parser = at_least_one())]
    pub seq_len: Option<usize>,
    /// Run so many examples at a time, and add up their gradients [default: the whole batch]
    #[arg(long, value_name = "M", value_parser = at_least_one())]
    pub micro_batch: Option<usize>,
    /// AdamW's learning rate [default: 5e-5, or 2e-4 with --lora-rank]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    pub lr: Option<f64>,
    /// Raise the learning rate from nothing over so many steps [default: 0]
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<u64>,
    /// How it then falls, to 0 after the last step [default: constant]
    #[arg(long, value_name = "SHAPE", value_parser = PossibleValuesParser::new(["constant", "linear", "cosine"]))]
    pub schedule: Option<String>,
    /// Scale the gradients down where their norm is above this
    #[arg(long, value_name = "X", value_parser = positive)]
    pub max_grad_norm: Option<f64>,
    /// AdamW's weight decay [default: 0.01]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    pub weight_decay: Option<f64>,
    /// Decides the order of the examples, and an adapter's first values [default: 0]
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    /// The steps between checkpoints; Ctrl-C, SIGHUP and SIGTERM save too [default: 100, or with
    /// validation an epoch if that is shorter]
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    pub checkpoint_every: Option<usize>,
    /// Go on from the checkpoint in --out, with the settings that it has
    #[arg(long)]
    pub resume: bool,
    /// Under MPI, keep each part of the optimizer's state on one rank alone
    #[arg(long)]
    pub shard_optimizer: bool,
    /// Under MPI, send gradients in 16 bits
    #[arg(long, value_name = "DTYPE", value_parser = PossibleValuesParser::new(["f16", "bf16"]))]
    pub compress_gradients: Option<String>,
    #[command(flatten)]
    pub device: Placement,
}

fn number(text: &str, is_allowed: fn(f64) -> bool, range: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|&it: &f64| it.is_finite() && is_allowed(it));
    number.ok_or_else(|| format!("it must be a number {range}"))
}

fn positive(text: &str) -> Result<f64, String> {
    number(text, |it| it > 0.0, "above 0")
}

fn not_negative(text: &str) -> Result<f64, String> {
    number(text, |it| it >= 0.0, "of 0 or more")
}

fn share(text: &str) -> Result<f64, String> {
    number(text, |it| (0.0..1.0).contains(&it), "from 0 to below 1, such as 0.1")
}

fn part_and_column(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((part, column)) if PARTS.contains(&part) => Ok((part.into(), column.into())),
        _ => Err(format!("write it as PART=NAME, where PART is one of {}", PARTS.join(", "))),
    }
}
