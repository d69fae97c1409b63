//! Launches `elementwise.wgsl`.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{KernelStyle, Result, dtype::Lane, program::Epilogue};

/// Vector accesses pay for their longer shader from so many elements on.
const QUADS_FROM: usize = 1 << 16;

pub(super) fn shader(count: usize, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let mut packed =
        epilogue.stores.iter().map(|store| &store.to).filter(|to| to.dtype.size() < 4).peekable();
    let owns_words =
        packed.peek().is_some() && packed.all(|to| to.view.is_dense() && to.view.aligned);
    let size = workgroup_size(style);
    let mut accesses = epilogue.expr.loads().chain(epilogue.stores.iter().map(|store| &store.to));
    let has_quads = count >= QUADS_FROM
        && count.is_multiple_of(4)
        && accesses.all(|it| it.dtype.size() == 4 && it.view.is_dense() && it.view.aligned);
    let (count, usual_items) = if has_quads { (count / 4, 1) } else { (count, 4) };

    let mut shader = ShaderBuilder::default();
    shader.constant("WORKGROUP_SIZE", size);
    shader.constant("THREAD_STEP", if owns_words { 4 } else { 1 });
    shader.constant("ITEM_STEP", if owns_words { 1 } else { size });
    shader.param("count", count);
    // On a software adapter, starting a thread costs as much as several elements.
    let (items, text) = if style == KernelStyle::Software && !owns_words {
        let items = (count / (16 * size)).clamp(usual_items, 256);
        (items, shader.unnamed_param(items))
    } else {
        (usual_items, format!("{usual_items}u"))
    };
    shader.define("items", format!("fn items() -> u32 {{ return {text}; }}"));
    match has_quads {
        true => shader.quad_store_hook(epilogue),
        false => shader.store_hook(epilogue, Lane::F32, owns_words),
    }
    shader.finish(Kernel::Elementwise, count.div_ceil(items * size))
}
