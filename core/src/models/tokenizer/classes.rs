//! transformers has a class for each family of tokenizers. Those below take little more than the
//! vocabulary from tokenizer.json, and build the other steps from the settings.

use serde_json::{Map, Value};
use tokenizers::{
    AddedToken, AddedVocabulary, DecoderWrapper, ModelWrapper, NormalizerWrapper,
    PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer,
    decoders::{self, byte_fallback::ByteFallback, fuse::Fuse, strip::Strip, wordpiece::WordPiece},
    normalizers::{BertNormalizer, NFC, Replace},
    pre_tokenizers::{
        bert::BertPreTokenizer,
        byte_level::ByteLevel,
        metaspace::{Metaspace, PrependScheme},
        sequence::Sequence,
        split::{Split, SplitPattern},
    },
    processors::bert::BertProcessing,
};

use super::settings::Settings;

const QWEN2_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const LIKE_BERT: [&str; 7] =
    ["Bert", "ConvBert", "DistilBert", "Electra", "LayoutLM", "MobileBert", "SqueezeBert"];

/// The model types that get tokenizer.json as it is, whatever class they name.
const CLASSLESS: [&str; 7] =
    ["granite", "granitemoe", "ministral3", "mistral", "mistral3", "mixtral", "phi3"];

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// The vocabulary of a GGUF file, which llama.cpp's rules have settled already.
    Gguf,
    /// tokenizer.json as it is.
    Plain,
    /// A class that is not known here. It gets tokenizer.json, and `add_prefix_space`.
    Other,
    Llama,
    Qwen2,
    Gpt2,
    Bert,
}

fn steps(tokenizer: &Tokenizer) -> Vec<PreTokenizerWrapper> {
    match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref().to_vec(),
        step => step.into_iter().cloned().collect(),
    }
}

impl Class {
    /// From tokenizer_config.json, config.json and tokenizer.json.
    pub fn of(config: &Map<String, Value>, model: &Value, stored: &Tokenizer) -> Self {
        let named = config.get("tokenizer_class").and_then(Value::as_str);
        let named = named.or(model["tokenizer_class"].as_str());
        let named = named.map(|it| it.trim_end_matches("Fast").trim_end_matches("Tokenizer"));
        let name = match (model["model_type"].as_str(), named) {
            // transformers does not believe what the files of these say.
            (Some(kind), _) if CLASSLESS.contains(&kind) => "PreTrained",
            (Some("qwen2"), _) | (Some("qwen3" | "qwen3_moe"), None) => "Qwen2",
            (_, Some(name)) => name,
            (Some("gpt2"), None) => "GPT2",
            (Some("bert"), None) => "Bert",
            (_, None) => "PreTrained",
        };
        let is_bytes =
            steps(stored).iter().any(|it| matches!(it, PreTokenizerWrapper::ByteLevel(_)));
        // Some models name a class that their vocabulary does not fit, and that would garble text.
        match (name, stored.get_model(), is_bytes) {
            ("Llama" | "CodeLlama", ModelWrapper::BPE(_), false) => Self::Llama,
            ("Qwen2", ModelWrapper::BPE(_), true) => Self::Qwen2,
            ("GPT2", ModelWrapper::BPE(_), true) => Self::Gpt2,
            (name, ModelWrapper::WordPiece(_), _) if LIKE_BERT.contains(&name) => Self::Bert,
            ("PreTrained" | "TokenizersBackend" | "Llama", ..) => Self::Plain,
            _ => Self::Other,
        }
    }

    /// The special tokens that it has unless the files say otherwise.
    pub fn usual_tokens(self) -> &'static [(&'static str, &'static str)] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gguf | Self::Plain | Self::Other => &[],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Qwen2 => &[("eos_token", END), ("unk_token", END), ("pad_token", END)],
            Self::Gpt2 => &[("bos_token", END), ("eos_token", END), ("unk_token", END)],
            Self::Bert => &[
                ("unk_token", "[UNK]"),
                ("sep_token", "[SEP]"),
                ("pad_token", "[PAD]"),
                ("cls_token", "[CLS]"),
                ("mask_token", "[MASK]"),
            ],
        }
    }
}

/// Makes tokenizer.json what transformers makes of it. Where there is such a file, that ignores
/// `add_bos_token` and `add_eos_token`.
pub fn apply(settings: &Settings, tokenizer: &mut Tokenizer) -> Result<()> {
    match settings.class {
        Class::Gguf => return Ok(()),
        Class::Plain => {}
        Class::Other => set_prefix_space(settings, tokenizer),
        Class::Llama => llama(settings, tokenizer)?,
        Class::Qwen2 | Class::Gpt2 => byte_level(settings, tokenizer)?,
        Class::Bert => bert(settings, tokenizer)?,
    }
    add_tokens(settings, tokenizer)?;
    if settings.class == Class::Bert {
        let [sep, cls] = ["sep_token", "cls_token"].map(|name| {
            let text = settings.token(name).ok_or(format!("it has no {name}"))?;
            Ok::<_, String>((text.into(), tokenizer.token_to_id(text).unwrap_or_default()))
        });
        tokenizer.with_post_processor(Some(BertProcessing::new(sep?, cls?)));
    }
    if wants_mistral_words(settings, tokenizer) {
        use_mistral_words(tokenizer)?;
    }
    tokenizer.set_encode_special_tokens(settings.flag("split_special_tokens", false));
    Ok(())
}

fn add_tokens(settings: &Settings, tokenizer: &mut Tokenizer) -> Result<()> {
    let named = || settings.named_tokens.iter().map(|it| &it.1);
    let special = || named().chain(&settings.extra_tokens);
    let known = tokenizer.get_added_tokens_decoder();
    let mut new: Vec<_> = settings.added_tokens.values().cloned().collect();
    for token in special() {
        if known.values().chain(&new).all(|it| it.content != token.content) {
            new.push(token.clone());
        }
    }
    new.iter_mut().for_each(|token| token.special |= named().any(|it| it.content == token.content));
    if settings.class == Class::Qwen2 {
        new.extend(special().map(|it| AddedToken::from(&it.content, true)));
    }
    tokenizer.add_tokens(new).map(drop)
}

/// Leaves the vocabulary and the post-processor.
fn start_afresh(tokenizer: &mut Tokenizer, normalizer: Option<NormalizerWrapper>) -> Result<()> {
    tokenizer.with_added_vocabulary(AddedVocabulary::new()).with_normalizer(normalizer).map(drop)
}

fn reset_merging(tokenizer: &mut Tokenizer, falls_back_to_bytes: bool) {
    if let ModelWrapper::BPE(bpe) = tokenizer.get_model() {
        let mut bpe = bpe.clone();
        (bpe.dropout, bpe.unk_token, bpe.ignore_merges) = (None, None, false);
        (bpe.continuing_subword_prefix, bpe.end_of_word_suffix) = (None, None);
        (bpe.fuse_unk, bpe.byte_fallback) = (falls_back_to_bytes, falls_back_to_bytes);
        tokenizer.with_model(bpe);
    }
}

fn llama(settings: &Settings, tokenizer: &mut Tokenizer) -> Result<()> {
    start_afresh(tokenizer, None)?;
    reset_merging(tokenizer, true);
    let mut steps: Vec<DecoderWrapper> =
        vec![Replace::new("▁", " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    let mut scheme = PrependScheme::Never;
    if settings.flag("add_prefix_space", true) {
        steps.push(Strip::new(' ', 1, 0).into());
        let is_legacy = settings.flag("legacy", false);
        scheme = if is_legacy { PrependScheme::Always } else { PrependScheme::First };
    }
    tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    tokenizer.with_decoder(Some(decoders::sequence::Sequence::new(steps)));
    Ok(())
}

fn split(words: &str) -> Result<PreTokenizerWrapper> {
    let pattern = SplitPattern::Regex(words.into());
    Ok(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into())
}

fn byte_level(settings: &Settings, tokenizer: &mut Tokenizer) -> Result<()> {
    let is_qwen = settings.class == Class::Qwen2;
    start_afresh(tokenizer, is_qwen.then(|| NFC.into()))?;
    reset_merging(tokenizer, false);
    let mut steps: Vec<_> = is_qwen.then(|| split(QWEN2_WORDS)).transpose()?.into_iter().collect();
    steps.push(ByteLevel::new(settings.flag("add_prefix_space", false), true, !is_qwen).into());
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok(())
}

fn bert(settings: &Settings, tokenizer: &mut Tokenizer) -> Result<()> {
    let normalizer = BertNormalizer::new(
        true,
        settings.flag("tokenize_chinese_chars", true),
        settings.given("strip_accents"),
        settings.flag("do_lower_case", true),
    );
    start_afresh(tokenizer, Some(normalizer.into()))?;
    if let ModelWrapper::WordPiece(pieces) = tokenizer.get_model() {
        let mut pieces = pieces.clone();
        pieces.unk_token = settings.token("unk_token").unwrap_or_default().into();
        (pieces.continuing_subword_prefix, pieces.max_input_chars_per_word) = ("##".into(), 100);
        tokenizer.with_model(pieces);
    }
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_decoder(Some(WordPiece::default()));
    Ok(())
}

fn set_prefix_space(settings: &Settings, tokenizer: &mut Tokenizer) {
    let Some(adds) = settings.given("add_prefix_space") else { return };
    let mut steps = steps(tokenizer);
    for step in &mut steps {
        match step {
            PreTokenizerWrapper::ByteLevel(bytes) => bytes.add_prefix_space = adds,
            PreTokenizerWrapper::Metaspace(it)
                if (it.prepend_scheme == PrependScheme::Never) == adds =>
            {
                it.prepend_scheme = if adds { PrependScheme::Always } else { PrependScheme::Never };
            }
            _ => {}
        }
    }
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
}

/// `fix_mistral_regex` counts for a large vocabulary that transformers 5 has not saved yet.
fn wants_mistral_words(settings: &Settings, tokenizer: &Tokenizer) -> bool {
    let is_old_mistral = |version: &str| version < "5" && settings.model["model_type"] == "mistral";
    settings.flag("fix_mistral_regex", false)
        && tokenizer.get_vocab_size(true) > 100_000
        && settings.model["transformers_version"].as_str().is_none_or(is_old_mistral)
}

fn use_mistral_words(tokenizer: &mut Tokenizer) -> Result<()> {
    let (lead, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let rest = r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let words = split(&format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|{rest}"))?;
    let later = match tokenizer.get_pre_tokenizer() {
        None => return Ok(()),
        Some(PreTokenizerWrapper::Sequence(_)) => steps(tokenizer).into_iter().skip(1).collect(),
        Some(PreTokenizerWrapper::Metaspace(_)) => vec![ByteLevel::new(false, true, false).into()],
        Some(step) => vec![step.clone()],
    };
    tokenizer.with_pre_tokenizer(Some(Sequence::new([vec![words], later].concat())));
    Ok(())
}
