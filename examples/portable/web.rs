//! The checkpoint comes from the page, and goes back to it.

use std::sync::Arc;

use coracle::{ByteSource, DeviceOptions};
use coracle_wasm::{BlobSource, OpfsSpill};
use wasm_bindgen::prelude::*;
use web_sys::File;

use crate::training;

/// The page calls `train` when the visitor asks for it.
pub fn start() -> coracle::Result<()> {
    Ok(())
}

#[wasm_bindgen]
pub async fn train(
    device: &str,
    file: Option<File>,
    say: &js_sys::Function,
) -> Result<Vec<u8>, JsError> {
    // Otherwise a panic would be a trap, which has no message.
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&panic.to_string())));
    let options = DeviceOptions::new(device.parse()?).spill(Arc::new(OpfsSpill::new()));
    let saved =
        file.map(|it| Arc::new(BlobSource::new(it.name(), it.into())) as Arc<dyn ByteSource>);
    Ok(training::train(options, saved, |line| drop(say.call1(&JsValue::NULL, &line.into())))
        .await?)
}
