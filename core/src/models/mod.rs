//! Models, loaded from Hugging Face folders or GGUF files: Llama, Gemma, Qwen, gpt-oss and others
//! to generate text, BERT and its relatives for embeddings and scores, and ResNet for images.
//! [`Architecture`] adds a family of your own.
//!
//! ```
//! use coracle::{Device, Result, formats::Files, models::*};
//!
//! async fn answer(files: &dyn Files, device: &Device, question: &str) -> Result<String> {
//!     let model = LanguageModel::load(files, device).await?;
//!     let tokenizer = Tokenizer::load(files).await?;
//!     let prompt = tokenizer.encode_chat(&[Message::user(question)])?;
//!     let mut generator = Generator::new(model, Sampling::greedy());
//!     generator.start(&prompt, 100)?;
//!     let mut reply = Vec::new();
//!     while let Some(token) = generator.next_token().await? {
//!         reply.push(token);
//!     }
//!     tokenizer.decode(&reply)
//! }
//! ```

mod adapted;
mod adapter;
mod architecture;
mod batch;
mod bert;
mod cache;
mod config;
mod constraints;
mod conversation;
mod decoder;
mod embedding;
mod families;
mod finetune;
mod generation;
mod generator;
mod gguf;
mod language_model;
mod maps;
mod mixture;
mod multimodal;
mod pass;
mod placement;
mod pool;
mod recoded;
mod reply;
mod resnet;
mod rope;
mod sampling;
#[cfg(feature = "schema")]
mod schema;
mod speculation;
mod steering;
mod store;
mod template;
mod tokenizer;
mod weights;

pub use adapted::Adapted;
pub use adapter::{Lora, Merged, WithAdapter};
pub use architecture::{Architecture, Dimensions, Remembered};
pub use cache::KvCache;
pub use config::{embedding_files, optional_files};
pub use conversation::{Chat, Conversation, Message};
pub use embedding::{CrossEncoder, Embedding, EmbeddingModel, Score};
pub use families::register;
pub use finetune::Finetuning;
pub use generator::{Generator, StopReason};
pub use gguf::{GgufForm, GgufModel};
pub use language_model::LanguageModel;
pub use pass::Pass;
pub use reply::{Guide, Piece, Reply, ReplyOptions};
pub use resnet::ResNet;
pub use rope::{Rope, RopeConfig};
pub use sampling::Sampling;
#[cfg(feature = "schema")]
pub use schema::Schemas;
pub use speculation::Speculation;
pub use steering::Scores;
pub use tokenizer::{LiteralTokenizer, TextStream, Tokenizer, Version1Tokenizer};
pub use weights::{ExpertSizes, Weights};

fn check_context(tokens: usize, limit: usize) -> crate::Result<()> {
    if tokens > limit { Err(crate::Error::past_context(tokens, limit)) } else { Ok(()) }
}

fn not_finite() -> crate::Error {
    let message =
        "the model's output is not finite, so its weights are corrupt; download them again";
    crate::ErrorKind::Model(message.into()).into()
}
