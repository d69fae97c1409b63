//! From a tokenizer to the vocabulary of a GGUF file. Each error is a reason why there can be none.

use rustc_hash::FxHashMap;
use serde_json::{Map, Value, json};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
};

use crate::models::{
    LanguageModel, Tokenizer,
    gguf::{
        tokenizer::{byte_level_steps, word_patterns},
        tokens::{CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED},
    },
};

const BYTE: u64 = 6;
/// llama.cpp's names for the ways to cut a text into words, one for each.
const RULES: [&str; 8] =
    ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"];
/// A text that each of those cuts otherwise.
const PROBE: &str = "The 1234567 naïve coracles AREN'T seaworthy, don't row!\n\n  fn camelCase() {\n\t東京 कि a/b }/\n x  7";

pub(super) fn of(
    tokenizer: &Tokenizer,
    model: &LanguageModel,
) -> Result<Map<String, Value>, String> {
    let json = tokenizer.to_json();
    let (own, mut file) = (&json["model"], Map::new());
    if own["type"] != "BPE" {
        return Err(format!("its tokenizer is of the kind {}", own["type"]));
    }
    let mut set =
        |key: &str, value: Value| drop(file.insert(format!("tokenizer.ggml.{key}"), value));
    let (texts, kinds) = tokens(&json, model.vocabulary_len())?;
    let merges = own["merges"].as_array().into_iter().flatten();
    let merges = merges.filter_map(|it| it[0].as_str().zip(it[1].as_str()));
    if own["byte_fallback"] == true {
        // SentencePiece first joins the pair whose token has the best score.
        let mut ranks = FxHashMap::default();
        for (rank, (left, right)) in merges.enumerate() {
            ranks.entry([left, right].concat()).or_insert(rank);
        }
        let score = |text: &String| ranks.get(text).map_or(-1e9, |&it| -1.0 - it as f64);
        let first = tokenizer.encode("a").map_err(|it| it.to_string())?;
        set("model", json!("llama"));
        set("scores", texts.iter().map(score).collect());
        set(
            "add_space_prefix",
            json!(first.iter().any(|&it| tokenizer.token_bytes(it).starts_with(b" "))),
        );
    } else {
        set("model", json!("gpt2"));
        set("pre", json!(rule_of(&json)?));
        set("merges", merges.map(|(left, right)| format!("{left} {right}")).collect());
    }

    let id_of = |role: &str| {
        tokenizer.named_token(role).and_then(|name| texts.iter().position(|it| it == name))
    };
    let framed = tokenizer.encode("").map_err(|it| it.to_string())?;
    let (named_end, ends) = (id_of("eos_token").map(|it| it as u32), model.end_tokens());
    let end = named_end.or(ends.first().copied());
    let start =
        framed.first().filter(|&&it| Some(it) != end || id_of("bos_token") == Some(it as usize));
    // A file names three tokens that end a reply. The one that ends a turn matters most.
    let mut others: Vec<_> = ends.iter().copied().filter(|&it| Some(it) != end).collect();
    others.sort_by_key(|&it| Some(it) != tokenizer.turn_end_token());
    let roles = [
        ("bos", start.map(|&it| it as usize).or(id_of("bos_token"))),
        ("eos", end.map(|it| it as usize)),
        ("eot", others.first().map(|&it| it as usize)),
        ("eom", others.get(1).map(|&it| it as usize)),
        ("unknown", id_of("unk_token")),
        ("padding", id_of("pad_token")),
    ];
    for (role, id) in roles {
        id.into_iter().for_each(|id| set(&format!("{role}_token_id"), json!(id)));
    }
    set("add_bos_token", json!(start.is_some()));
    set("add_eos_token", json!(framed.len() > usize::from(start.is_some())));
    set("tokens", json!(texts));
    set("token_type", json!(kinds));
    for (name, source) in tokenizer.templates() {
        let suffix = if name == "default" { String::new() } else { format!(".{name}") };
        file.insert(format!("tokenizer.chat_template{suffix}"), json!(source));
    }
    Ok(file)
}

/// The text and the kind of each row of the embedding.
fn tokens(json: &Value, count: usize) -> Result<(Vec<String>, Vec<u64>), String> {
    let mut all: Vec<_> = (0..count).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let own = json["model"]["vocab"].as_object().into_iter().flatten().map(|(text, id)| {
        let is_byte =
            json["model"]["byte_fallback"] == true && text.len() == 6 && text.starts_with("<0x");
        (id, text.as_str(), if is_byte { BYTE } else { NORMAL })
    });
    let added = json["added_tokens"].as_array().into_iter().flatten().map(|it| {
        let kind = if it["special"] == true { CONTROL } else { USER_DEFINED };
        (&it["id"], it["content"].as_str().unwrap_or_default(), kind)
    });
    for (id, text, kind) in own.chain(added) {
        let kind = if json["model"]["unk_token"] == text { UNKNOWN } else { kind };
        match id.as_u64().and_then(|it| all.get_mut(it as usize)) {
            Some(token) => *token = (text.into(), kind),
            // Gemma 3 has such a one, for images.
            None if kind == CONTROL => {}
            None => return Err(format!("its token {text:?} has no embedding")),
        }
    }
    Ok(all.into_iter().unzip())
}

fn rule_of(json: &Value) -> Result<&'static str, String> {
    let words = |steps: &Value| {
        let (steps, mut text) = (
            serde_json::from_str::<PreTokenizerWrapper>(&steps.to_string()).ok()?,
            PreTokenizedString::from(PROBE),
        );
        steps.pre_tokenize(&mut text).ok()?;
        let words = text.get_splits(OffsetReferential::Original, OffsetType::Byte);
        Some(words.into_iter().map(|it| it.0.to_owned()).collect::<Vec<_>>())
    };
    let (own, takes_whole_words) =
        (words(&json["pre_tokenizer"]), json["model"]["ignore_merges"] == true);
    let rules = RULES.into_iter().filter_map(|name| Some((name, word_patterns(name)?)));
    let alike = rules.filter(|(_, it)| own.is_some() && words(&byte_level_steps(&it.0)) == own);
    let best = alike.min_by_key(|(_, it)| it.1 != takes_whole_words);
    best.map(|it| it.0)
        .ok_or_else(|| "its tokenizer cuts words by a rule that llama.cpp lacks".into())
}

/// Compares the tokenizer with what a reader makes of its file.
pub(super) fn check(own: &Tokenizer, written: &Tokenizer) -> Result<(), String> {
    match own.encode(PROBE).ok() == written.encode(PROBE).ok() {
        true => Ok(()),
        false => Err("its tokenizer would give other tokens there".into()),
    }
}
