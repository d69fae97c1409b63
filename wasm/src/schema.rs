//! Holds replies to JSON schemas. The parser is large, so it is a wasm module of its own, which only a page that
//! uses a schema fetches.

// The TypeScript has the documentation.
#![allow(missing_docs)]

use coracle::{Error, models};
use js_sys::Uint8Array;
use wasm_bindgen::prelude::*;

fn message(error: Error) -> String {
    error.to_string()
}

#[wasm_bindgen]
pub struct Schemas(models::Schemas);

#[wasm_bindgen]
impl Schemas {
    #[wasm_bindgen(constructor)]
    pub fn new(tokens: Vec<Uint8Array>, end_tokens: &[u32]) -> Result<Self, String> {
        let tokens = tokens.iter().map(Uint8Array::to_vec).collect();
        models::Schemas::of_tokens(tokens, end_tokens).map(Self).map_err(message)
    }

    pub fn guide(&self, schema: &str) -> Result<Guide, String> {
        self.0.guide(schema).map(Guide).map_err(message)
    }
}

#[wasm_bindgen]
pub struct Guide(Box<dyn models::Guide>);

#[wasm_bindgen]
impl Guide {
    pub fn allowed(&mut self, last: Option<u32>) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.allowed(last).map_err(message)?.map(|it| it.into_iter().map(u8::from).collect()))
    }
}
