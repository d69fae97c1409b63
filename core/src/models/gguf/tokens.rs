//! The kinds and roles of a GGUF file's tokens, as llama.cpp reads them. It knows many by their text,
//! since converters often give them the wrong kind.

use serde_json::Value;

use super::GgufModel;

// The kinds of token.
pub(super) const NORMAL: u64 = 1;
pub(super) const UNKNOWN: u64 = 2;
pub(super) const CONTROL: u64 = 3;
pub(super) const USER_DEFINED: u64 = 4;
pub(super) const UNUSED: u64 = 5;

/// Chat models end a turn with these, and older files do not say so.
const TURN_ENDS: [&str; 6] =
    ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"];

/// These end a reply too.
const OTHER_ENDS: &str = "</s> <eos> [EOS] <EOT> _<EOT> [EOT] <|eot|> <end_of_turn> <end_of_utterance> \
    <turn|> <|tool_response> <|return|> <|call|> <|calls|> <|flush|> <｜end▁of▁sentence｜>";

/// The roles in filling a gap in code, and the texts that have them where the file names no token.
/// The first three end a reply.
const GAP_ROLES: [(&str, &str); 6] = [
    ("fim_pad", "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"),
    ("fim_rep", "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>"),
    ("fim_sep", "<|file_sep|>"),
    ("fim_pre", "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE>"),
    ("fim_suf", "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF>"),
    ("fim_mid", "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID>"),
];

fn is_among(text: &str, list: &str) -> bool {
    // Few tokens end like these, which spares the search for the others.
    text.ends_with(['>', ']']) && list.split(' ').any(|it| it == text)
}

impl GgufModel {
    pub(super) fn vocabulary(&self, key: &str) -> &Value {
        self.get(&format!("tokenizer.ggml.{key}"))
    }

    /// Each with the kind that the file gives it.
    fn listed_tokens(&self) -> impl Iterator<Item = (&str, u64)> {
        let (texts, kinds) = (self.vocabulary("tokens").as_array(), self.vocabulary("token_type"));
        let all = texts.into_iter().flatten().enumerate();
        all.map(|(id, text)| {
            (text.as_str().unwrap_or_default(), kinds[id].as_u64().unwrap_or(NORMAL))
        })
    }

    /// Each with its kind.
    pub(super) fn tokens(&self) -> Vec<(&str, u64)> {
        let mut tokens: Vec<_> = self.listed_tokens().collect();
        if self.is_version_1 {
            return tokens;
        }
        let unnamed = GAP_ROLES.iter().filter(|(role, _)| self.special(role).is_none());
        let by_text = unnamed.filter_map(|(_, texts)| self.first_among(texts));
        for id in by_text.chain(self.ends_by_text()) {
            tokens[id].1 = CONTROL;
        }
        tokens
    }

    fn first_among(&self, texts: &str) -> Option<usize> {
        self.listed_tokens().position(|(text, _)| is_among(text, texts))
    }

    fn ends_by_text(&self) -> impl Iterator<Item = usize> {
        // Where there are tokens for tool calls, this one only ends a part of the reply.
        let has_parts = ["<|return|> <|flush|>", "<|call|> <|calls|>"]
            .iter()
            .all(|it| self.first_among(it).is_some());
        // In Gemma 4, which has this one, `</s>` is a tag of HTML.
        let is_gemma4 = self.first_among("<|tool_response>").is_some();
        let ends = move |text: &str| {
            (TURN_ENDS.contains(&text) || is_among(text, OTHER_ENDS))
                && !(has_parts && text == "<|end|>")
                && !(is_gemma4 && text == "</s>")
        };
        self.listed_tokens().enumerate().filter(move |(_, (text, _))| ends(text)).map(|it| it.0)
    }

    /// The id and text of the token with a role, such as `bos`.
    pub(super) fn special(&self, role: &str) -> Option<(usize, &str)> {
        let text = |id: usize| Some((id, self.vocabulary("tokens").get(id)?.as_str()?));
        let named = self.vocabulary(&format!("{role}_token_id")).as_u64();
        let sentence_piece = ["unknown", "bos", "eos"].iter().position(|&it| it == role);
        let usual =
            sentence_piece.filter(|_| self.vocabulary("model") == "llama" && !self.is_version_1);
        named.and_then(|id| text(id.try_into().ok()?)).or(usual.and_then(text))
    }

    /// The end tokens that the file marks as such. The first of them ends a text in training.
    pub(super) fn marked_end_tokens(&self) -> Vec<usize> {
        let ends_turn =
            |(id, (text, kind))| (kind == CONTROL && TURN_ENDS.contains(&text)).then_some(id);
        sorted(self.named_ends().chain(self.listed_tokens().enumerate().filter_map(ends_turn)))
    }

    /// All that end a reply.
    pub(super) fn end_tokens(&self) -> Vec<usize> {
        let in_gaps = GAP_ROLES[..3].iter().filter_map(|(role, texts)| {
            self.special(role).map(|it| it.0).or_else(|| self.first_among(texts))
        });
        sorted(self.named_ends().chain(in_gaps).chain(self.ends_by_text()))
    }

    fn named_ends(&self) -> impl Iterator<Item = usize> {
        ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(self.special(role)?.0))
    }
}

fn sorted(ids: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort_by_cached_key(|&it| it as u128);
    ids.dedup();
    ids
}
