//! Launches `elementwise.wgsl`.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{KernelStyle, Result, dtype::Lane, program::Epilogue};

pub(super) fn shader(count: usize, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let mut packed =
        epilogue.stores.iter().map(|store| &store.to).filter(|to| to.dtype.size() < 4).peekable();
    let owns_words =
        packed.peek().is_some() && packed.all(|to| to.view.is_dense() && to.view.aligned);
    let size = workgroup_size(style);

    let mut shader = ShaderBuilder::default();
    shader.constant("WORKGROUP_SIZE", size);
    shader.constant("THREAD_STEP", if owns_words { 4 } else { 1 });
    shader.constant("ITEM_STEP", if owns_words { 1 } else { size });
    shader.param("count", count);
    shader.store_hook(epilogue, Lane::F32, owns_words);
    shader.finish(Kernel::Elementwise, count.div_ceil(4 * size))
}
