//! Launches `peak.wgsl`.

use coracle_shaders::Kernel;

use super::{
    Gpu,
    launch::Launch,
    shader::{Bound, ShaderBuilder},
};
use crate::Result;

const THREADS: usize = 256;
const TURNS: usize = 64;

impl Gpu {
    /// Returns how many it did.
    pub(super) async fn run_multiply_adds(&mut self, about: u64) -> Result<u64> {
        let per_group = (THREADS * TURNS * 256) as u64;
        let mut shader = ShaderBuilder::default();
        shader.constant("WORKGROUP_SIZE", THREADS);
        shader.param("turns", TURNS);
        shader.param("factor", 0.5f32.to_bits() as usize);
        let flag = shader.bind(Bound::Flag, "f32", true);
        shader.define("keep", format!("fn keep(value: f32) {{ {flag}[3] = value; }}"));
        let shader = shader.finish(Kernel::PEAK, about.div_ceil(per_group) as usize)?;
        let groups: u64 = shader.grid.iter().map(|&side| u64::from(side)).product();
        let pipeline = self.pipelines.get(&self.context, &shader.variant, &shader.writable);
        self.launch(&Launch::new(pipeline, shader, 0), (&[], &[]), Default::default()).await?;
        self.wait_until_idle().await.map(|()| groups * per_group)
    }
}
