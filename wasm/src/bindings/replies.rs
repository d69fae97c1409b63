//! The replies of a language model.

use std::cell::Cell;

use coracle::{
    Error, Result,
    models::{Generator, Guide, Reply, ReplyOptions, Sampling},
};
use futures::lock::Mutex;
use js_sys::{Function, Promise, Uint8Array};
use wasm_bindgen::prelude::*;

use super::{
    handles::{get, insert},
    models::TextModel,
    results::{array, promise, thrown},
};
use crate::js::Thrown;

/// A KV cache, with the reply that is being written through it.
struct Writer {
    generator: Mutex<Generator>,
    reply: Cell<Option<Reply>>,
}

#[wasm_bindgen(js_name = newWriter)]
pub fn new_writer(model: u32) -> u32 {
    let generator = Generator::new(get::<TextModel>(model).model.clone(), Sampling::greedy());
    insert(Writer { generator: generator.into(), reply: Cell::default() })
}

/// `settings` has pairs of a key and its value. A key of 0 or more is a token with a bias, and the others count down
/// through the `SETTINGS` of the TypeScript.
#[wasm_bindgen(js_name = newSampling)]
pub fn new_sampling(temperature: f64, seed: f64, settings: &[f64]) -> Thrown<u32> {
    let set = |sampling: Sampling, &[key, value]: &[f64; 2]| match key as i32 {
        -1 => Ok(sampling.top_k(value as usize)),
        -2 => sampling.top_p(value),
        -3 => sampling.min_p(value),
        -4 => sampling.repetition_penalty(value),
        -5 => sampling.presence_penalty(value),
        -6 => sampling.frequency_penalty(value),
        -7 => sampling.log_probabilities(value as usize),
        _ => sampling.logit_bias(key as u32, value),
    };
    let sampling = Sampling::with_temperature(temperature, seed as u64);
    sampling
        .and_then(|it| settings.as_chunks().0.iter().try_fold(it, set))
        .map(insert)
        .map_err(thrown)
}

#[wasm_bindgen(js_name = maxReplyLength)]
pub fn max_reply_length(model: u32, prompt_length: usize) -> Option<usize> {
    get::<TextModel>(model).model.max_reply_len(prompt_length)
}

/// The bytes of each token, and the end tokens.
#[wasm_bindgen(unchecked_return_type = "[Uint8Array[], number[]]")]
pub fn vocabulary(model: u32) -> JsValue {
    let TextModel { model, tokenizer } = &*get(model);
    let tokens = tokenizer.all_token_bytes(model.vocabulary_len());
    let tokens: Vec<JsValue> = tokens.iter().map(|it| Uint8Array::from(&it[..]).into()).collect();
    let ends: Vec<JsValue> = model.end_tokens().iter().map(|&it| it.into()).collect();
    array(&[array(&tokens), array(&ends)])
}

/// A function of JS, which gives a byte for each token, and throws strings.
struct GuideInJs(Function);

impl Guide for GuideInJs {
    fn allowed(&mut self, last: Option<u32>) -> Result<Option<Vec<bool>>> {
        let bytes = self.0.call1(&JsValue::NULL, &last.into());
        let bytes =
            bytes.map_err(|it| Error::invalid("generate", it.as_string().unwrap_or_default()))?;
        let is_allowed = |bytes: Uint8Array| bytes.to_vec().into_iter().map(|it| it != 0).collect();
        Ok((!bytes.is_undefined()).then(|| is_allowed(bytes.unchecked_into())))
    }
}

/// It waits for a step of an earlier reply that was left running.
#[wasm_bindgen(js_name = startReply, unchecked_return_type = "Promise<void>")]
pub fn start_reply(
    model: u32,
    writer: u32,
    prompt: Vec<u32>,
    max_tokens: usize,
    sampling: u32,
    stop_strings: Vec<String>,
    guide: Option<Function>,
) -> Promise {
    let (model, writer) = (get::<TextModel>(model), get::<Writer>(writer));
    let sampling = Sampling::clone(&get(sampling));
    let mut options = ReplyOptions::new(max_tokens).stop_at(stop_strings);
    if let Some(guide) = guide {
        options = options.guided_by(Box::new(GuideInJs(guide)));
    }
    promise(async move {
        let mut generator = writer.generator.lock().await;
        generator.set_sampling(sampling);
        writer.reply.set(Some(Reply::start(&mut generator, &model.tokenizer, &prompt, options)?));
        Ok(())
    })
}

/// A token, the text that it completes, and whether the reply is cut if it ends with it. If log probabilities are
/// wanted, the token's own follows, and then each of the likeliest tokens and its.
#[wasm_bindgen(
    js_name = nextToken,
    unchecked_return_type = "Promise<[number, string, boolean | undefined, ...number[]] | undefined>"
)]
pub fn next_token(writer: u32) -> Promise {
    let writer = get::<Writer>(writer);
    promise(async move {
        let mut generator = writer.generator.lock().await;
        let Some(mut reply) = writer.reply.take() else { return Ok(JsValue::UNDEFINED) };
        let Some(piece) = reply.next(&mut generator).await? else { return Ok(JsValue::UNDEFINED) };
        writer.reply.set(Some(reply));
        let mut values =
            vec![piece.token.into(), piece.text.into(), piece.stop.map(|it| it.is_cut()).into()];
        if let Some(scores) = piece.scores {
            values.push(scores.chosen.into());
            for (token, score) in scores.likeliest {
                values.push(token.into());
                values.push(score.into());
            }
        }
        Ok(array(&values))
    })
}
