//! The bytes that single tokens stand for.

use tokenizers::{DecoderWrapper, Model};

use super::Tokenizer;

/// A byte-level vocabulary shows each byte as a character, and moves those that do not print past 255.
fn byte_of(shown: char) -> Option<u8> {
    let prints = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    match u8::try_from(shown) {
        Ok(byte) => Some(byte),
        Err(_) => (0..=255).filter(|it| !prints(it)).nth(shown as usize - 256),
    }
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(all) => all.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

impl Tokenizer {
    /// What a token adds to a text, which may be a part of a character. A special one gives its name.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        if let Some(added) =
            self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token)
        {
            return added.content.clone().into();
        }
        let piece = self.inner.get_model().id_to_token(token).unwrap_or_default();
        if self.inner.get_decoder().is_some_and(is_byte_level) {
            return piece.chars().filter_map(byte_of).collect();
        }
        let digits = piece.strip_prefix("<0x").and_then(|it| it.strip_suffix('>'));
        match digits.and_then(|it| u8::from_str_radix(it, 16).ok()) {
            Some(byte) => vec![byte],
            None => piece.replace('▁', " ").into(),
        }
    }

    /// The same for the first so many tokens, where a special one has none.
    pub fn all_token_bytes(&self, count: usize) -> Vec<Vec<u8>> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_special = |token| added.get(&token).is_some_and(|it| it.special);
        (0..count as u32)
            .map(|it| if is_special(it) { Vec::new() } else { self.token_bytes(it) })
            .collect()
    }
}
