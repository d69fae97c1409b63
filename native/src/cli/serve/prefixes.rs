//! The caches of replies that have ended, for later prompts that start alike.

use std::collections::VecDeque;

use coracle::{Result, models::Generator};

/// A start that is shorter saves less than the copy of a cache costs.
const LEAST_SHARED: usize = 16;

/// From the one that was used longest ago.
pub struct Prefixes {
    idle: VecDeque<Generator>,
    capacity: usize,
}

fn common(generator: &Generator, prompt: &[u32]) -> usize {
    generator.tokens().iter().zip(prompt).take_while(|(a, b)| a == b).count()
}

impl Prefixes {
    pub fn new(capacity: usize) -> Self {
        Self { idle: VecDeque::new(), capacity }
    }

    pub fn keep(&mut self, generator: Generator) {
        if self.idle.len() == self.capacity {
            self.idle.pop_front();
        }
        self.idle.push_back(generator);
    }

    /// The generator to start on a prompt. It is `fresh`, unless the prompt carries on the text of an idle one.
    pub fn best_for(
        &mut self,
        prompt: &[u32],
        running: &[Generator],
        mut fresh: Generator,
    ) -> Result<Generator> {
        let all = running.iter().chain(&self.idle).enumerate();
        let Some((at, best)) = all.max_by_key(|it| common(it.1, prompt)) else { return Ok(fresh) };
        let shared = common(best, prompt);
        // Another chat that has only its system message in common must not lose its cache.
        let is_continued = shared * 10 >= best.tokens().len() * 9;
        if let Some(place) = at.checked_sub(running.len()).filter(|_| is_continued) {
            return Ok(self.idle.remove(place).unwrap_or(fresh));
        }
        if shared >= LEAST_SHARED {
            fresh.share_cache_of(best)?;
        }
        Ok(fresh)
    }
}
