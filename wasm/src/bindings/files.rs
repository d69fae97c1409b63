//! Safetensors files and checkpoints.

use std::{collections::BTreeMap, sync::Arc};

use coracle::{
    Checkpoint, Device, Error, Result,
    formats::SafeTensors,
    nn::{Buffer, Module, Parameter, Visitor},
};
use js_sys::{Array, Promise, Uint8Array};
use wasm_bindgen::prelude::*;
use web_sys::Blob;

use super::{
    handles::{self, get},
    results::{Output, promise, thrown},
    training::{SharedOptimizer, between_steps},
};
use crate::{
    BlobSource,
    js::{Thrown, describe},
};

/// A file that is written piece by piece, outside wasm memory.
#[derive(Default)]
struct Pieces(Array);

impl Pieces {
    fn push(&self, bytes: &[u8]) -> Result<()> {
        self.0.push(&Uint8Array::from(bytes));
        Ok(())
    }

    fn into_blob(self) -> Result<JsValue> {
        let blob = Blob::new_with_u8_array_sequence(&self.0);
        blob.map(Into::into).map_err(|thrown| Error::file("the new file", describe(&thrown)))
    }
}

/// Each name with its tensor, or with why that cannot be loaded; and the metadata.
#[wasm_bindgen(
    js_name = loadSafetensors,
    unchecked_return_type = "Promise<[[string, number | Error][], [string, string][]]>"
)]
pub fn load_safetensors(name: String, blob: Blob, device: u32) -> Promise {
    let device = get::<Device>(device);
    promise(async move {
        let file = SafeTensors::open(Arc::new(BlobSource::new(name, blob))).await?;
        let mut tensors = Vec::new();
        for name in file.names() {
            let loaded = file.load(name, &device).await;
            tensors.push((name.to_owned(), loaded.map_or_else(thrown, Output::into_js)));
        }
        Ok((tensors, Vec::from_iter(file.metadata().clone())))
    })
}

/// `metadata` has each key and then its text.
#[wasm_bindgen(js_name = saveSafetensors, unchecked_return_type = "Promise<Blob>")]
pub fn save_safetensors(names: Vec<String>, tensors: &[u32], metadata: Vec<String>) -> Promise {
    let tensors = handles::tensors(tensors);
    // Collecting into a map would bring in a sort of its own.
    let (pairs, mut metadata) = (metadata, BTreeMap::new());
    metadata.extend(pairs.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone())));
    promise(async move {
        let named: Vec<_> = names.iter().map(String::as_str).zip(&tensors).collect();
        let file = Pieces::default();
        SafeTensors::write(&named, &metadata, &mut |bytes| file.push(bytes)).await?;
        file.into_blob()
    })
}

/// The parameters and buffers of a JS module. Their order tells which name of a tied one is its first.
struct Cells(Vec<(String, Box<dyn Module>)>);

impl Cells {
    fn new(names: Vec<String>, cells: &[u32]) -> Self {
        let cell = |&handle: &u32| -> Box<dyn Module> {
            match handles::any(handle).downcast_ref::<Parameter>() {
                Some(parameter) => Box::new(parameter.clone()),
                None => Box::new(Buffer::clone(&get(handle))),
            }
        };
        Self(names.into_iter().zip(cells.iter().map(cell)).collect())
    }
}

impl Module for Cells {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.0.iter().for_each(|(name, cell)| visitor.child(name, cell));
    }
}

#[wasm_bindgen(js_name = saveCheckpoint, unchecked_return_type = "Promise<Blob>")]
pub fn save_checkpoint(
    names: Vec<String>,
    cells: &[u32],
    optimizer: Option<u32>,
) -> Thrown<Promise> {
    let model = Cells::new(names, cells);
    let checkpoint = match optimizer {
        Some(optimizer) => between_steps(optimizer, |it| Checkpoint::of_training(&model, it))?,
        None => Checkpoint::of(&model),
    };
    Ok(promise(async move {
        let file = Pieces::default();
        checkpoint.write(&mut |bytes| file.push(bytes)).await?;
        file.into_blob()
    }))
}

#[wasm_bindgen(js_name = loadCheckpoint, unchecked_return_type = "Promise<void>")]
pub fn load_checkpoint(
    name: String,
    blob: Blob,
    device: u32,
    names: Vec<String>,
    cells: &[u32],
    optimizer: Option<u32>,
) -> Promise {
    let (model, device) = (Cells::new(names, cells), get::<Device>(device));
    let optimizer = optimizer.map(get::<SharedOptimizer>);
    promise(async move {
        let checkpoint = Checkpoint::open(Arc::new(BlobSource::new(name, blob)), &device).await?;
        match optimizer {
            Some(optimizer) => checkpoint.resume(&model, &mut *optimizer.lock().await),
            None => model.load_state_dict(&checkpoint.state_dict()),
        }
    })
}
