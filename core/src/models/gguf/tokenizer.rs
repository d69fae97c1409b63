//! The tokenizer.json that a GGUF file's vocabulary stands for.

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Map, Value, json};

use super::{
    GgufModel,
    tokens::{CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED},
};
use crate::Result;
use crate::models::maps;

/// Keys that llama.cpp has for other kinds of tokenizer, and that must be off for these.
const UNSUPPORTED: [&str; 4] = [
    "normalizer.lowercase",
    "normalizer.nfkc",
    "normalizer.strip_accents",
    "remove_extra_whitespaces",
];

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

const CONTRACTION: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";

/// The pattern of Llama 3 and Qwen, which differ in what counts as a letter, and in how many digits make a word.
fn newer_pattern(letters: &str, digits: &str) -> String {
    let word = format!(r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+");
    format!(r"{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")
}

/// That of Mistral and OpenAI, where a capital starts a word.
fn cased_pattern(ending: &str, digits: &str) -> String {
    let (lead, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    format!("{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}|{digits}|{rest}")
}

/// The patterns that cut a text into words under one of llama.cpp's rules, and whether it is like Llama 3's.
pub(super) fn word_patterns(rule: &str) -> Option<(Vec<String>, bool)> {
    Some(match rule {
        "gpt-2" | "phi-2" | "mpt" | "olmo" => (vec![GPT2.into()], false),
        "smollm" | "starcoder" | "refact" | "command-r" | "codeshell" | "exaone" | "minerva-7b" => {
            (vec![r"\p{N}".into(), GPT2.into()], false)
        }
        "llama3" | "llama-v3" | "llama-bpe" | "falcon3" | "lfm2" => {
            (vec![newer_pattern(r"\p{L}", r"\p{N}{1,3}")], true)
        }
        "smaug-bpe" | "dbrx" => (vec![newer_pattern(r"\p{L}", r"\p{N}{1,3}")], false),
        "qwen2" | "deepseek-r1-qwen" | "stablelm2" => {
            (vec![newer_pattern(r"\p{L}", r"\p{N}")], false)
        }
        "qwen35" => (vec![newer_pattern(r"\p{L}\p{M}", r"\p{N}")], false),
        "tekken" => (vec![cased_pattern("", r"\p{N}")], true),
        "gpt-4o" => (vec![cased_pattern(&format!("{CONTRACTION}?"), r"\p{N}{1,3}")], false),
        "default" => {
            ([r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}"].map(Into::into).into(), false)
        }
        _ => return None,
    })
}

fn byte_level() -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false })
}

/// The `pre_tokenizer` with those patterns.
pub(super) fn byte_level_steps(patterns: &[String]) -> Value {
    let split = |it| json!({ "type": "Split", "pattern": { "Regex": it }, "behavior": "Isolated", "invert": false });
    let steps: Vec<_> = patterns.iter().map(split).chain([byte_level()]).collect();
    json!({ "type": "Sequence", "pretokenizers": steps })
}

impl GgufModel {
    pub(super) fn tokenizer_config(&self) -> Value {
        let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast" });
        for (key, role) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")]
        {
            self.special(role).inspect(|(_, text)| config[format!("{key}_token")] = json!(text));
        }
        config["chat_template"] = self.get("tokenizer.chat_template").clone();
        config
    }

    fn has_option(&self, key: &str) -> bool {
        self.vocabulary(key) == true && !self.is_version_1
    }

    pub(super) fn tokenizer(&self) -> Result<Value> {
        if let Some(key) = UNSUPPORTED.into_iter().find(|key| self.has_option(key)) {
            return Err(self.refusal(format!("its tokenizer.ggml.{key} is not supported")));
        }
        let tokens = self.tokens();
        let (mut tokenizer, usually_starts) = match self.vocabulary("model").as_str() {
            Some("gpt2") => self.byte_level()?,
            Some("llama") => (self.sentence_piece(&tokens, &self.merges_by_score(&tokens)), true),
            Some("gemma4") => (self.sentence_piece(&tokens, &self.listed_merges()), true),
            None | Some("none" | "no_vocab") => return Err(self.refusal("it has no tokenizer")),
            Some(other) => {
                let problem = format!(
                    "its tokenizer is of the kind {other}, and only gpt2, llama and gemma4 are supported"
                );
                return Err(self.refusal(problem));
            }
        };
        let (mut ids, mut added) = (Map::new(), Vec::new());
        let padding = match self.is_version_1 {
            true => FxHashSet::default(),
            false => padding(&tokens, &tokenizer["model"]["merges"]),
        };
        let name = self.get("general.name").as_str().unwrap_or_default().to_lowercase();
        let is_phi3 = (name.contains("phi-3") || name.contains("phi3")) && !self.is_version_1;
        for (id, &(text, kind)) in tokens.iter().enumerate().filter(|it| !padding.contains(it.1.0))
        {
            ids.entry(text).or_insert(json!(id));
            let takes_spaces = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&text);
            if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) && !text.is_empty() {
                added.push(json!({
                    "id": id, "content": text, "special": kind != USER_DEFINED,
                    "single_word": false, "lstrip": false, "rstrip": takes_spaces, "normalized": false,
                }));
            }
        }
        tokenizer["version"] = json!("1.0");
        tokenizer["model"]["type"] = json!("BPE");
        tokenizer["model"]["vocab"] = ids.into();
        tokenizer["added_tokens"] = added.into();
        tokenizer["post_processor"] = self.framing(usually_starts);
        Ok(tokenizer)
    }

    /// Adds the start and end tokens that the file asks for.
    fn framing(&self, usually_starts: bool) -> Value {
        let [start, end] = [("bos", usually_starts), ("eos", false)].map(|(role, usual)| {
            let is_added = self.vocabulary(&format!("add_{role}_token")).as_bool().unwrap_or(usual);
            self.special(role).filter(|_| is_added)
        });
        let piece =
            |(_, text): (usize, &str)| json!({ "SpecialToken": { "id": text, "type_id": 0 } });
        let [first, second] =
            ["A", "B"].map(|id| json!({ "Sequence": { "id": id, "type_id": 0 } }));
        let single: Vec<_> =
            [start.map(piece), Some(first.clone()), end.map(piece)].into_iter().flatten().collect();
        let entry = |(id, text): (usize, &str)| {
            (text.to_owned(), json!({ "id": text, "ids": [id], "tokens": [text] }))
        };
        let specials: Map<_, _> = maps::gathered(start.into_iter().chain(end).map(entry));
        json!({ "type": "TemplateProcessing", "single": single, "pair": [first, second], "special_tokens": specials })
    }

    /// Also says whether such a model usually begins with a start token.
    fn byte_level(&self) -> Result<(Value, bool)> {
        let kind = self.vocabulary("pre").as_str().unwrap_or("default");
        let (patterns, is_like_llama3) = word_patterns(kind).ok_or_else(|| {
            self.refusal(format!(
                "its tokenizer cuts words by the rule {kind} (tokenizer.ggml.pre), which is not supported; use the model's safetensors version"
            ))
        })?;
        let composes = self.has_option("normalizer.nfc");
        let tokenizer = json!({
            "normalizer": composes.then(|| json!({ "type": "NFC" })),
            "pre_tokenizer": byte_level_steps(&patterns),
            "decoder": byte_level(),
            "model": { "merges": self.listed_merges(), "ignore_merges": is_like_llama3 },
        });
        Ok((tokenizer, is_like_llama3))
    }

    fn listed_merges(&self) -> Vec<(&str, &str)> {
        let merges = self.vocabulary("merges").as_array().into_iter().flatten();
        merges.filter_map(|it| it.as_str()?.split_once(' ')).collect()
    }

    /// SentencePiece joins whichever neighbours make the token with the best score. As a list of
    /// merges, that is every way to cut a token in two, by that score.
    fn merges_by_score<'a>(&self, tokens: &[(&'a str, u64)]) -> Vec<(&'a str, &'a str)> {
        let all = || tokens.iter().copied();
        let kinds: &[u64] = if self.is_version_1 { &[NORMAL] } else { &[0, NORMAL, UNUSED] };
        let pieces = || all().enumerate().filter(|(_, (_, kind))| kinds.contains(kind));
        let ids: FxHashMap<&str, usize> = pieces().map(|(id, (text, _))| (text, id)).collect();
        let (scores, mut merges) = (self.vocabulary("scores"), Vec::new());
        for (id, (text, _)) in pieces() {
            for (left, right) in text.char_indices().skip(1).map(|(at, _)| text.split_at(at)) {
                if ids.contains_key(left) && ids.contains_key(right) {
                    merges.push((scores[id].as_f64().unwrap_or(0.0), left, right));
                }
            }
        }
        merges.sort_by_cached_key(|it| maps::descending(it.0));
        merges.iter().map(|it| (it.1, it.2)).collect()
    }

    fn sentence_piece(&self, tokens: &[(&str, u64)], merges: &[(&str, &str)]) -> Value {
        let replace =
            |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
        let mut normalizers = vec![replace(" ", "▁")];
        let mut decoders =
            vec![replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
        if self
            .vocabulary("add_space_prefix")
            .as_bool()
            .unwrap_or(self.vocabulary("model") == "llama")
        {
            normalizers.insert(0, json!({ "type": "Prepend", "prepend": "▁" }));
            decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
        }
        let unknown = tokens.iter().find(|it| it.1 == UNKNOWN).map(|it| it.0);
        json!({
            "normalizer": { "type": "Sequence", "normalizers": normalizers },
            "decoder": { "type": "Sequence", "decoders": decoders },
            "model": { "merges": merges, "unk_token": unknown, "fuse_unk": true, "byte_fallback": true },
        })
    }
}

/// The tokens that only fill up the vocabulary. They are left out of it, and so show as nothing.
fn padding<'a>(tokens: &[(&'a str, u64)], merges: &Value) -> FxHashSet<&'a str> {
    let mut unused: FxHashSet<_> =
        tokens.iter().filter(|it| it.1 == UNUSED).map(|it| it.0).collect();
    for merge in merges.as_array().into_iter().flatten() {
        let [left, right] = [0, 1].map(|side| merge[side].as_str().unwrap_or_default());
        for text in [left, right, &[left, right].concat()] {
            unused.remove(text);
        }
    }
    unused
}
