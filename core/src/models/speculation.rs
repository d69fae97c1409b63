//! Guesses at the next tokens, which one pass of the model then checks.
//!
//! That pass gives the logits after each guess. Every token is still chosen from the model's own logits, with the draw that it
//! would have had anyway, and a wrong guess only makes those after it useless. So guesses change no token.

use std::fmt::Debug;

use super::{Generator, LanguageModel, Sampling};
use crate::{BoxFuture, Result, Shareable};

/// A match of so many tokens is as good as any longer one.
const MAX_MATCH: usize = 8;
/// One token alone says too little of what follows.
const MIN_MATCH: usize = 2;

/// Where a [`Generator`] gets its guesses. See [`Generator::set_speculation`].
#[derive(Debug)]
pub struct Speculation(pub(super) Box<dyn Guesser>);

pub(super) trait Guesser: Debug + Shareable {
    /// Up to `count` tokens that may follow. `sampling` has the draws that the model will take.
    fn guess<'a>(
        &'a mut self,
        tokens: &'a [u32],
        count: usize,
        sampling: &'a Sampling,
    ) -> BoxFuture<'a, Result<Vec<u32>>>;
}

impl Speculation {
    /// Guesses that the text goes on as it did when its last few tokens came before. That suits replies which quote or edit
    /// their prompt, and costs nothing where there is no match.
    pub fn repeats() -> Self {
        Self(Box::new(Repeats))
    }

    /// Guesses with a smaller model, which should have the same tokenizer.
    pub fn draft(model: LanguageModel) -> Self {
        Self(Box::new(Generator::new(model, Sampling::greedy())))
    }
}

#[derive(Debug)]
struct Repeats;

/// What followed the longest earlier match of the last tokens, and of equally long ones the latest.
fn repeated(tokens: &[u32], count: usize) -> Vec<u32> {
    let matching = |end: usize| {
        tokens[..end]
            .iter()
            .rev()
            .zip(tokens.iter().rev())
            .take(MAX_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    match (1..tokens.len()).max_by_key(|&end| matching(end)) {
        // Where it reaches the present, the text is a loop.
        Some(end) if matching(end) >= MIN_MATCH => {
            tokens[end..].iter().copied().cycle().take(count).collect()
        }
        _ => Vec::new(),
    }
}

impl Guesser for Repeats {
    fn guess<'a>(
        &'a mut self,
        tokens: &'a [u32],
        count: usize,
        _: &'a Sampling,
    ) -> BoxFuture<'a, Result<Vec<u32>>> {
        Box::pin(std::future::ready(Ok(repeated(tokens, count))))
    }
}

impl Guesser for Generator {
    fn guess<'a>(
        &'a mut self,
        tokens: &'a [u32],
        count: usize,
        sampling: &'a Sampling,
    ) -> BoxFuture<'a, Result<Vec<u32>>> {
        Box::pin(async move {
            let (model, mut guesses) = (self.model(), Vec::new());
            if tokens.len() > model.context_len()
                || tokens.iter().any(|&it| it as usize >= model.vocabulary_len())
            {
                return Ok(guesses);
            }
            // With the same draws, models that think alike choose alike.
            self.set_sampling(sampling.clone());
            self.start(tokens, count)?;
            while let Some(token) = self.next_token().await? {
                guesses.push(token);
            }
            Ok(guesses)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::repeated;

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued() {
        assert_eq!(repeated(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 2), [4, 5]);
        assert_eq!(repeated(&[2, 3, 4, 9, 2, 3, 6, 1, 2, 3], 2), [6, 1]);
        assert_eq!(repeated(&[7, 1, 2, 1, 2], 5), [1, 2, 1, 2, 1]);
        assert!(repeated(&[1, 2, 3, 2], 4).is_empty() && repeated(&[1], 4).is_empty());
    }
}
