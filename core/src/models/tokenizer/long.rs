//! Encoding a corpus in pieces, with the tokens that it has as a whole.

use std::ops::Range;

use tokenizers::{Encoding, Token};

use super::{Tokenizer, failure};
use crate::Result;

const PIECE: usize = 1 << 16;
/// The tokens at the ends of a piece can be wrong, so pieces overlap by so many bytes.
const OVERLAP: usize = 1 << 11;
/// Two pieces are joined in the middle of that, if they agree on so many tokens there.
const AGREEMENT: usize = 8;

impl Tokenizer {
    /// [`encode`](Self::encode) for a whole corpus. That takes over a hundred times the text's size in
    /// memory, so this goes in pieces.
    pub fn encode_long(&self, text: &str) -> Result<Vec<u32>> {
        let boundary = |at| text.floor_char_boundary(at);
        let (mut piece, mut done) = (0..boundary(PIECE), 0);
        let (mut tokens, mut current) = (Vec::new(), self.locate(text, &piece)?);
        let from = |located: &[(u32, usize)], at| located.partition_point(|it| it.1 < at);
        while piece.end < text.len() {
            // To start where a token does keeps a long run of digits or spaces in step.
            let start = current[..from(&current, piece.end - OVERLAP)].last().map(|it| it.1);
            let later = boundary(start.unwrap_or(piece.start))..boundary(piece.end + PIECE);
            let (next, middle) = (self.locate(text, &later)?, piece.end - OVERLAP / 2);
            let [ours, theirs] =
                [&current, &next].map(|it| it[from(it, middle)..].get(..AGREEMENT));
            if ours.is_some() && ours == theirs {
                let settled = &current[from(&current, done)..from(&current, middle)];
                tokens.extend(settled.iter().map(|it| it.0));
                (piece, done, current) = (later, middle, next);
            } else {
                piece.end = boundary(piece.end + piece.len());
                current = self.locate(text, &piece)?;
            }
        }
        tokens.extend(current[from(&current, done)..].iter().map(|it| it.0));

        // The special tokens go around one that stands for the whole text.
        let whole = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = self.inner.post_process(whole, None, true).map_err(failure)?;
        let parts: Vec<_> = framed.get_ids().split(|&it| it == u32::MAX).collect();
        Ok(parts.join(&tokens[..]))
    }

    /// The tokens of a piece of a text, each with the byte at which it starts.
    fn locate(&self, text: &str, piece: &Range<usize>) -> Result<Vec<(u32, usize)>> {
        let encoding = self.inner.encode(&text[piece.clone()], false).map_err(failure)?;
        let starts = encoding.get_offsets().iter().map(|it| piece.start + it.0);
        Ok(encoding.get_ids().iter().copied().zip(starts).collect())
    }
}
