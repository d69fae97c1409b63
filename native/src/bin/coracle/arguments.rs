//! The command line's grammar.

use clap::{Args, Parser, Subcommand, builder::RangedU64ValueParser};
use coracle::{ByteSize, DeviceChoice};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Runs language models on any GPU or on the CPU, within a GPU memory budget if you set one.
#[derive(Parser)]
#[command(name = "coracle", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the GPUs, best first, and the CPU
    Devices,
    /// Download a model, or check and repair a cached one, and print its folder
    Download {
        /// A hub id
        model: String,
    },
    /// Answer one prompt
    Generate(Generate),
    /// Talk with a model: each line of input is one turn
    Chat(Chat),
    /// Turn texts into vectors, one line of numbers for each
    Embed(Embed),
    /// Measure a device
    Bench(Bench),
}

#[derive(Args)]
pub struct Generate {
    /// The question, or with --raw the text to continue
    #[arg(long, allow_hyphen_values = true)]
    pub prompt: String,
    #[command(flatten)]
    pub generation: Generation,
}

#[derive(Args)]
pub struct Chat {
    /// The first turn
    #[arg(long, allow_hyphen_values = true)]
    pub prompt: Option<String>,
    #[command(flatten)]
    pub generation: Generation,
}

#[derive(Args)]
pub struct Generation {
    /// A hub id, or a folder with config.json
    #[arg(default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Skip the model's chat template
    #[arg(long)]
    pub raw: bool,
    /// Instructions that come before the first turn
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value_t = 256)]
    pub max_tokens: usize,
    /// Use at most this much of the model's context, which bounds the memory of the KV cache
    #[arg(long, value_name = "TOKENS", value_parser = at_least_one())]
    pub context: Option<usize>,
    /// How random the choice of each token is; 0 always takes the likeliest
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    pub temperature: f64,
    /// Draw only from the K likeliest tokens
    #[arg(long, value_name = "K")]
    pub top_k: Option<usize>,
    /// Draw only from the fewest tokens whose probabilities reach P
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    pub top_p: Option<f64>,
    /// Makes the draws repeatable
    #[arg(long, value_name = "S")]
    pub seed: Option<u64>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Embed {
    /// A hub id or a folder of a BERT model, such as sentence-transformers/all-MiniLM-L6-v2
    pub model: String,
    /// One or more texts; write one that starts with a dash as --text=TEXT
    #[arg(long, required = true, num_args = 1..)]
    pub text: Vec<String>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Bench {
    /// Time this model, in place of the kernels and a synthetic model
    pub model: Option<String>,
    /// The length of the timed prompt
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = at_least_one())]
    pub prompt_tokens: usize,
    /// How many decode steps are timed
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = at_least_one())]
    pub decode_tokens: usize,
    /// How many times each measurement is made; the median is reported
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = at_least_one())]
    pub repeats: usize,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Placement {
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The most GPU memory to use, such as 512MiB, 4GB or 1.5g; weights that do not fit are paged
    #[arg(long, value_name = "SIZE")]
    pub gpu_memory: Option<ByteSize>,
}

fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}
