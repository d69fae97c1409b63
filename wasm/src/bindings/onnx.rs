//! ONNX models.

use std::{future::poll_fn, pin::pin};

use coracle::{
    DType, Device, Result, Tensor, autocast,
    formats::Files,
    nn::Module,
    onnx::{Model, Port, Size},
};
use js_sys::Promise;
use wasm_bindgen::prelude::*;

use super::{
    handles::{self, get, insert},
    results::{Output, promise},
};

fn described(ports: &[Port]) -> Vec<impl Output + use<>> {
    let size = |size: &Size| match size {
        Size::Fixed(size) => JsValue::from(*size as f64),
        Size::Dynamic(name) => name.into(),
        _ => "".into(),
    };
    let sizes = |it: &Port| it.shape.as_ref().map(|it| it.iter().map(size).collect::<Vec<_>>());
    ports
        .iter()
        .map(|it| (it.name.clone(), it.element.to_string(), (sizes(it), it.is_sequence)))
        .collect()
}

/// The model, its inputs and outputs, and its named parameters.
#[wasm_bindgen(
    js_name = loadOnnx,
    unchecked_return_type = "Promise<[number, [string, string, [(number | string)[] | undefined, boolean]][][], [string, number][]]>"
)]
pub fn load_onnx(folder: u32, file: String, device: u32) -> Promise {
    let (folder, device) = (get::<Box<dyn Files>>(folder), get::<Device>(device));
    promise(async move {
        let model = Model::load(&**folder, &file, &device).await?;
        let ports = vec![described(model.inputs()), described(model.outputs())];
        let parameters = model.named_parameters().into_iter().map(|(name, it)| (name, insert(it)));
        Ok((insert(model), ports, parameters.collect::<Vec<_>>()))
    })
}

/// What `autocast` now says. The product is lazy, and never runs.
fn dtype_of_products(device: &Device) -> Result<DType> {
    let one = Tensor::ones([1, 1], DType::F32, device)?;
    Ok(one.matmul(&one)?.dtype())
}

/// Each name has the next `count` of the inputs.
#[wasm_bindgen(js_name = runOnnx, unchecked_return_type = "Promise<number[][]>")]
pub fn run_onnx(
    model: u32,
    names: Vec<String>,
    counts: Vec<u32>,
    inputs: &[u32],
    is_recording: bool,
) -> Promise {
    let (model, inputs) = (get::<Model>(model), handles::tensors(inputs));
    let products = inputs.first().map_or(Ok(DType::F32), |it| dtype_of_products(it.device()));
    promise(async move {
        let mut rest = &inputs[..];
        let lists =
            counts.iter().map(|&count| rest.split_off(..count as usize).unwrap_or_default());
        let inputs: Vec<_> = names.iter().map(String::as_str).zip(lists).collect();
        // The caller's `autocast` has ended by the time that this runs.
        let (products, mut run) = (products?, pin!(model.run_lists(&inputs)));
        let outputs =
            poll_fn(|cx| autocast(products, || Ok(run.as_mut().poll(cx)))?).await?.into_iter();
        let kept = |it: Tensor| if is_recording { it } else { it.detach() };
        Ok(outputs.map(|list| list.into_iter().map(kept).collect::<Vec<_>>()).collect::<Vec<_>>())
    })
}
