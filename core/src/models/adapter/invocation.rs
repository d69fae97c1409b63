//! An activated LoRA (aLoRA) acts only from where its invocation tokens last start in a prompt. What
//! comes before them runs through the model without it, so no layer needs to know of tokens.

use super::Adapter;
use crate::{
    DType, Result, Tensor,
    models::{KvCache, LanguageModel, generation::token_ids},
};

pub(super) const KEY: &str = "alora_invocation_tokens";

impl Adapter {
    fn invoked_at(&self, prompt: &[u32]) -> Result<usize> {
        let invocation = token_ids(&self.settings.json[KEY]);
        (0..prompt.len()).rfind(|&at| prompt[at..].starts_with(&invocation)).ok_or_else(|| {
            self.refusal(format!(
                "the prompt lacks its {KEY} {invocation:?}, so it would do nothing; add their text \
                 to the prompt, or leave the adapter out"
            ))
        })
    }
}

impl LanguageModel {
    fn activated_adapter(&self) -> Option<&Adapter> {
        self.adapter.as_deref().filter(|it| it.settings.has(KEY))
    }

    /// The whole weights and the rows of tokens that the adapter has brought stay.
    fn before_invocation(&self, adapter: &Adapter) -> Result<Self> {
        let mut rest = adapter.clone();
        rest.tensors.retain(|name, _| !name.contains(".lora_A.") && !name.contains(".lora_B."));
        Ok(self.rebuilt(self.weights().clone(), Some(rest))?.0)
    }

    /// The most tokens that a cache which was filled for one prompt can keep for the next.
    pub(in crate::models) fn adapted_alike(&self, earlier: &[u32], next: &[u32]) -> Result<usize> {
        let Some(adapter) = self.activated_adapter() else { return Ok(usize::MAX) };
        let (earlier, next) = (adapter.invoked_at(earlier).unwrap_or(0), adapter.invoked_at(next)?);
        Ok(if earlier == next { usize::MAX } else { earlier.min(next) })
    }

    pub(in crate::models) fn has_invocation(&self) -> bool {
        self.activated_adapter().is_some()
    }

    /// Fills the cache with the part of a prompt that the adapter does not act on.
    pub(in crate::models) async fn run_up_to_invocation(
        &self,
        prompt: &[u32],
        cache: &mut KvCache,
    ) -> Result<()> {
        let Some(adapter) = self.activated_adapter().filter(|_| cache.len() < prompt.len()) else {
            return Ok(());
        };
        let (start, model) = (adapter.invoked_at(prompt)?, self.before_invocation(adapter)?);
        let ids: Vec<_> =
            prompt[cache.len().min(start)..start].iter().map(|it| it.cast_signed()).collect();
        model
            .remember(
                &Tensor::from_slice(&ids, [1, ids.len()], self.device())?,
                cache,
                prompt.len(),
            )
            .await
    }

    /// The logits for tokens [batch, count], which the cache has room for.
    pub(in crate::models) async fn logits_of(
        &self,
        tokens: &Tensor,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let mut run = |model: &Self, tokens: &Tensor| {
            model.architecture.logits(&model.hidden_states(tokens, Some(&mut *cache))?)
        };
        let Some(adapter) = self.activated_adapter().filter(|_| tokens.numel() > 0) else {
            return run(self, tokens);
        };
        let (count, ids) = (tokens.size(1)?, tokens.to_dtype(DType::U32)?.to_vec::<u32>().await?);
        let starts = ids.chunks(count).map(|it| adapter.invoked_at(it));
        let starts = starts.collect::<Result<Vec<_>>>()?;
        if starts.iter().any(|&it| it != starts[0]) {
            let advice = "run them apart, or with generators";
            return Err(
                adapter.refusal(format!("the rows have its {KEY} at different places; {advice}"))
            );
        }
        if starts[0] == 0 {
            return run(self, tokens);
        }
        let parts = tokens.split_with_sizes(&[starts[0], count - starts[0]], 1)?;
        Tensor::cat(&[run(&self.before_invocation(adapter)?, &parts[0])?, run(self, &parts[1])?], 1)
    }
}
