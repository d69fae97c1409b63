//! The settings of BERT and its relatives, and the names that they give their layers.

use std::num::NonZeroU32;

use serde::Deserialize;
use serde_json::Value;

use crate::{models::config::parse, nn::Activation};

pub const TYPES: [&str; 5] = ["bert", "distilbert", "mpnet", "roberta", "xlm-roberta"];

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Bert,
    /// It has no segments.
    DistilBert,
    /// RoBERTa without segments, and with a learnt bias for the distance between two tokens.
    MpNet,
    /// Its positions count on from the number of its padding token.
    #[serde(alias = "xlm-roberta")]
    Roberta,
}

pub struct Names {
    pub body: &'static str,
    pub blocks: &'static str,
    /// The queries, the keys, the values, their result and its norm.
    pub attention: [&'static str; 5],
    /// The way up, the way down and the norm.
    pub feed_forward: [&'static str; 3],
    /// The two layers of a classifier, which takes the first token.
    pub classifier: [&'static str; 2],
}

impl Kind {
    pub fn names(self) -> Names {
        let bert = Names {
            body: "bert",
            blocks: "encoder.layer",
            attention: [
                "attention.self.query",
                "attention.self.key",
                "attention.self.value",
                "attention.output.dense",
                "attention.output.LayerNorm",
            ],
            feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
            classifier: ["bert.pooler.dense", "classifier"],
        };
        let classifier = ["classifier.dense", "classifier.out_proj"];
        match self {
            Self::Bert => bert,
            Self::Roberta => Names { body: "roberta", classifier, ..bert },
            Self::MpNet => Names {
                body: "mpnet",
                attention: [
                    "attention.attn.q",
                    "attention.attn.k",
                    "attention.attn.v",
                    "attention.attn.o",
                    "attention.LayerNorm",
                ],
                classifier,
                ..bert
            },
            Self::DistilBert => Names {
                body: "distilbert",
                blocks: "transformer.layer",
                attention: [
                    "attention.q_lin",
                    "attention.k_lin",
                    "attention.v_lin",
                    "attention.out_lin",
                    "sa_layer_norm",
                ],
                feed_forward: ["ffn.lin1", "ffn.lin2", "output_layer_norm"],
                classifier: ["pre_classifier", "classifier"],
            },
        }
    }
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(rename = "model_type")]
    pub kind: Kind,
    pub vocab_size: NonZeroU32,
    pub hidden_size: NonZeroU32,
    pub intermediate_size: NonZeroU32,
    pub num_hidden_layers: NonZeroU32,
    pub num_attention_heads: NonZeroU32,
    pub max_position_embeddings: Option<usize>,
    pub type_vocab_size: Option<usize>,
    pub relative_attention_num_buckets: Option<usize>,
    pub layer_norm_eps: Option<f32>,
    pub hidden_act: Option<Activation>,
    pub position_embedding_type: Option<String>,
    pub is_decoder: Option<bool>,
    pad_token_id: Option<i64>,
}

impl Config {
    pub fn of(json: &Value) -> Result<Self, String> {
        let mut json = json.clone();
        if json["model_type"] == "distilbert" {
            for (own, usual) in [
                ("dim", "hidden_size"),
                ("n_layers", "num_hidden_layers"),
                ("n_heads", "num_attention_heads"),
            ] {
                json[usual] = json.get(usual).unwrap_or(&json[own]).clone();
            }
            (json["intermediate_size"], json["hidden_act"]) =
                (json["hidden_dim"].take(), json["activation"].take());
            json["layer_norm_eps"] = Value::Null;
        }
        parse("config.json", &json)
    }

    pub fn width(&self) -> usize {
        self.hidden_size.get() as usize
    }

    /// The token that takes no position, if they count on from its number.
    pub fn padding(&self) -> Option<usize> {
        match self.kind {
            Kind::Bert | Kind::DistilBert => None,
            Kind::MpNet => Some(1),
            Kind::Roberta => {
                Some(self.pad_token_id.map_or(1, |it| it.clamp(0, i32::MAX.into()) as usize))
            }
        }
    }

    pub fn positions(&self) -> usize {
        self.max_position_embeddings.unwrap_or(512)
    }

    /// The most tokens in a text.
    pub fn context(&self) -> usize {
        self.positions().saturating_sub(self.padding().map_or(0, |it| it + 1))
    }
}
