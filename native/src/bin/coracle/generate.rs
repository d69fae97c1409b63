//! `coracle generate`

use anyhow::Result;
use coracle::models::Generator;

use crate::{
    arguments::Generate,
    output::print_result,
    reply::Reply,
    setup::{self, Loaded},
};

/// A prefix of this length runs the same kernels as any longer prompt.
const WARM_UP_TOKENS: usize = 256;

pub fn run(arguments: &Generate, json: bool) -> Result<()> {
    let Loaded { model, tokenizer, sampling, mut conversation } =
        setup::load(&arguments.generation)?;
    let max_tokens = arguments.generation.max_tokens;
    let prompt = conversation.ask(&arguments.prompt, &tokenizer, model.context_len(), 0)?;
    if json {
        // The rates leave out loading and compilation, and drivers put off some of both until a
        // kernel first runs. A failure here recurs below, where its advice covers the whole reply.
        let mut rehearsal = Generator::new(model.clone(), sampling.clone());
        let prefix = prompt[..prompt.len().min(WARM_UP_TOKENS)].to_vec();
        let _ = Reply::generate(&mut rehearsal, &tokenizer, prefix, max_tokens.min(2), false);
    }
    let mut generator = Generator::new(model, sampling);
    let reply = Reply::generate(&mut generator, &tokenizer, prompt, max_tokens, !json)?;
    if json {
        print_result(reply.to_json(), generator.model().device(), reply.uploaded_last_step)?;
    }
    Ok(())
}
