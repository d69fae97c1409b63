//! The command line's grammar.

use std::path::PathBuf;

use clap::{
    ArgAction, Args, Parser, Subcommand,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};
use coracle::{BlockFormat, ByteSize, DeviceChoice, MatmulPrecision};

use crate::cli::{decoding::Decoding, finetune::Finetune};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Runs and trains models on any GPU or on the CPU, in whatever memory there is.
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
    /// Download a model, or check and repair a cached one, and print where it is
    Download {
        /// A hub id of any kind of model; owner/name:Q4_K_M picks a GGUF file, and owner/name@v2 a revision
        model: String,
        /// Only this file of any kind of model, such as onnx/model.onnx, unless it is cached
        #[arg(long, value_name = "NAME")]
        file: Vec<String>,
    },
    /// List the cached models with their sizes, or remove one
    Models {
        /// Remove this model and its quantised copies; owner/name@revision or owner/name:Q4_K_M removes only that
        #[arg(long, value_name = "MODEL")]
        remove: Option<String>,
    },
    /// Say what a language model needs, how much of it will be resident, and what speed to expect
    Info(Info),
    /// Answer one prompt, or a file of them
    Generate(Generate),
    /// Talk with a model: each line of input is one turn
    Chat(Chat),
    /// Serve a model with OpenAI's protocol, and a chat page
    Serve(Serve),
    /// Turn texts into vectors, one line of numbers for each
    Embed(Embed),
    /// Score texts against a query with a cross-encoder, and print them best first
    Rerank(Rerank),
    /// Train a model on your own text or chats
    Finetune(Finetune),
    /// Merge an adapter into its model, and write that as safetensors or as a GGUF file
    Export(Export),
    /// Run an ONNX model on .npy files
    Run(Run),
    /// Measure a device
    Bench(Bench),
    /// Test every kernel on a device, and print a report
    Check(Check),
}

#[derive(Args)]
pub struct Check {
    /// Run only the checks whose name holds this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub only: String,
    /// auto, cpu, gpu or gpu:N
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
    /// The most GPU memory to use, such as 512MiB, 4GB or 1.5g
    #[arg(long, value_name = "SIZE")]
    pub gpu_memory: Option<ByteSize>,
}

#[derive(Args)]
pub struct Generate {
    /// The question, or with --raw the text to continue. Several are joined by a blank line, and -
    /// stands for standard input [default: -]
    #[arg(long, allow_hyphen_values = true)]
    pub prompt: Vec<String>,
    /// A file, or -, with one prompt on each line; they run as a batch, and share each paged weight
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    pub prompts: Option<PathBuf>,
    /// The most of those prompts that run at once
    #[arg(long, value_name = "B", default_value_t = 64, value_parser = at_least_one())]
    pub batch_size: usize,
    #[command(flatten)]
    pub generation: Generation,
}

#[derive(Args)]
pub struct Chat {
    /// The first turn; - makes all of standard input one turn
    #[arg(long, allow_hyphen_values = true)]
    pub prompt: Option<String>,
    #[command(flatten)]
    pub generation: Generation,
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on; one that others can reach needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    pub port: u16,
    /// What clients must send as their key
    #[arg(long, value_name = "KEY", env = "CORACLE_API_KEY", hide_env_values = true)]
    pub api_key: Option<String>,
    /// Let anyone who can reach --host use the model
    #[arg(long)]
    pub no_api_key: bool,
    /// Answer to this name beside localhost, as behind a proxy; may be repeated
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
    /// The most replies that are made at once; others wait
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = RangedU64ValueParser::<usize>::new().range(1..=4096))]
    pub parallel: usize,
    /// A second model, for /v1/embeddings
    #[arg(long, value_name = "MODEL")]
    pub embedding_model: Option<String>,
    #[command(flatten)]
    pub generation: Generation,
}

#[derive(Args)]
pub struct Export {
    /// A hub id (owner/name:Q4_K_M picks a GGUF file), a folder with config.json, or a .gguf file
    pub model: String,
    /// The folder of a LoRA adapter for the model
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// A new folder for safetensors, or a new file that ends in .gguf
    #[arg(long, value_name = "DIR|FILE.gguf")]
    pub out: PathBuf,
    /// Quantise the merged weights of a GGUF file
    #[arg(long, value_name = "FORMAT", value_parser = block_format(), ignore_case = true)]
    pub quantize: Option<BlockFormat>,
    /// The dtype of the weights [default: that of the model's own]
    #[arg(long, value_parser = PossibleValuesParser::new(["f32", "f16", "bf16"]))]
    pub dtype: Option<String>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Generation {
    /// A hub id (owner/name:Q4_K_M picks a GGUF file), a folder with config.json, or a .gguf file
    #[arg(default_value = DEFAULT_MODEL)]
    pub model: String,
    /// Quantise the weights; that is done once, into a cached file
    #[arg(long, value_name = "FORMAT", value_parser = block_format(), ignore_case = true)]
    pub quantize: Option<BlockFormat>,
    /// The folder of a LoRA adapter for the model
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Skip the model's chat template
    #[arg(long)]
    pub raw: bool,
    /// Instructions that come before the first turn
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// Use at most this much of the model's context, which bounds the memory of the KV cache
    #[arg(long, value_name = "TOKENS", value_parser = at_least_one())]
    pub context: Option<usize>,
    #[command(flatten)]
    pub decoding: Decoding,
    /// Guess that the reply repeats earlier text, and check several tokens in one pass over the weights
    #[arg(long)]
    pub speculate: bool,
    /// Guess with this smaller model, which has the same tokenizer
    #[arg(long, value_name = "MODEL", conflicts_with = "speculate")]
    pub draft: Option<String>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Info {
    /// A hub id (owner/name:Q4_K_M picks a GGUF file), a folder with config.json, or a .gguf file
    pub model: String,
    /// Quantise the weights; that is done once, into a cached file
    #[arg(long, value_name = "FORMAT", value_parser = block_format(), ignore_case = true)]
    pub quantize: Option<BlockFormat>,
    /// The tokens in the KV cache [default: 2048, or the model's context]
    #[arg(long, value_name = "TOKENS", value_parser = at_least_one())]
    pub context: Option<usize>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Embed {
    /// A hub id or a folder, such as sentence-transformers/all-MiniLM-L6-v2
    pub model: String,
    /// One or more texts, where - stands for each line of standard input; write one that starts with
    /// a dash as --text=TEXT [default: -]
    #[arg(long, num_args = 1..)]
    pub text: Vec<String>,
    /// Put the model's prompt of this name, such as query, before each text [default: the one that
    /// its files name]
    #[arg(long, value_name = "NAME")]
    pub prompt_name: Option<String>,
    /// Scale each vector to length 1, even if the model's files do not
    #[arg(long)]
    pub normalize: bool,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Rerank {
    /// A hub id or a folder of a cross-encoder, such as cross-encoder/ms-marco-MiniLM-L6-v2
    pub model: String,
    /// The first text of each pair
    #[arg(long, allow_hyphen_values = true)]
    pub query: String,
    /// One or more texts, where - stands for each line of standard input; write one that starts with
    /// a dash as --text=TEXT [default: -]
    #[arg(long, num_args = 1..)]
    pub text: Vec<String>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Run {
    /// An .onnx file
    pub model: PathBuf,
    /// One of the model's inputs; without any, the error lists them
    #[arg(long, value_name = "NAME=FILE", num_args = 1.., value_parser = named_file)]
    pub input: Vec<String>,
    /// The folder for the outputs, as 0.npy, 1.npy and so on
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Time so many more runs, each with its outputs read back
    #[arg(long, value_name = "N", value_parser = at_least_one())]
    pub repeats: Option<usize>,
    #[command(flatten)]
    pub device: Placement,
}

#[derive(Args)]
pub struct Bench {
    /// Time this model, in place of the kernels and a synthetic model
    pub model: Option<String>,
    /// Quantise that model's weights
    #[arg(long, value_name = "FORMAT", value_parser = block_format(), ignore_case = true, requires = "model")]
    pub quantize: Option<BlockFormat>,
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
    /// auto, cpu, gpu or gpu:N. A list splits a language model by layers: gpu:0,gpu:1 shares them out,
    /// and gpu:0,cpu computes on the CPU what does not fit
    #[arg(long, default_value = "auto", value_delimiter = ',', action = ArgAction::Set)]
    pub device: Vec<DeviceChoice>,
    /// The most memory to use on each GPU, such as 512MiB, 4GB or 1.5g, or a list with one for each;
    /// what does not fit is paged [default: what is free, less some headroom]
    #[arg(long, value_name = "SIZE", value_delimiter = ',', action = ArgAction::Set)]
    pub gpu_memory: Vec<ByteSize>,
    /// The most host memory for tensors; the rest spills to a file [default: 5/8 of the machine's, or
    /// of the cgroup's limit]
    #[arg(long, value_name = "SIZE")]
    pub host_memory: Option<ByteSize>,
    /// The folder for that file [default: a temporary folder that is on a disk]
    #[arg(long, value_name = "DIR")]
    pub spill_dir: Option<PathBuf>,
    /// How exact matrix products must be: auto, highest, high or medium
    #[arg(long, value_name = "LEVEL", default_value = "auto")]
    pub precision: MatmulPrecision,
    /// Keep to the default kernels, and under auto to one device, so that every run gives the same bits
    #[arg(long)]
    pub no_autotune: bool,
    /// Time every kernel and transfer, and write a trace that ui.perfetto.dev opens
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
}

pub fn at_least_one() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u64::from(u32::MAX))
}

fn named_file(text: &str) -> Result<String, &'static str> {
    if text.contains('=') { Ok(text.into()) } else { Err("write it as NAME=FILE.npy") }
}

pub fn block_format() -> impl TypedValueParser<Value = BlockFormat> {
    PossibleValuesParser::new(["q8_0", "q6_k", "q4_k", "q4_0"])
        .try_map(|name| name.parse::<BlockFormat>())
}
