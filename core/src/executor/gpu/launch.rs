//! From a dispatch to the pipeline and parameters that run it.

use std::sync::Arc;

use futures::FutureExt;
use smallvec::SmallVec;

use super::{
    Gpu,
    kernels::{Candidate, candidates, shader_for},
    pipelines::Pipeline,
    shader::{Bound, Shader},
    trial::is_repeatable,
    tuner::{Rhythm, class_of},
};
use crate::{Result, executor::Binding, graph::Word, program::Dispatch};

/// A dispatch with all but its buffers and run-time arguments worked out.
pub(super) struct Launch {
    pipeline: Arc<Pipeline>,
    bindings: Vec<Bound>,
    params: Vec<Word>,
    grid: [u32; 2],
    /// It is the default among several candidates, which nobody has timed.
    pub is_untried: bool,
}

/// One for each dispatch of a program.
#[derive(Default)]
pub(crate) struct Launches {
    pub(super) list: Vec<Launch>,
    /// They are out of date once the GPU's is another.
    pub(super) generation: u64,
    pub(super) rhythm: Rhythm,
}

impl Launch {
    pub fn new(pipeline: Arc<Pipeline>, shader: Shader) -> Self {
        let Shader { bindings, params, grid, .. } = shader;
        Self { pipeline, bindings, params, grid, is_untried: false }
    }

    /// Faster and wrong: it leaves out half of the work.
    #[cfg(feature = "faults")]
    pub fn spoilt(self) -> Self {
        Self { grid: [self.grid[0] / 2, 1], ..self }
    }
}

impl Gpu {
    pub(super) fn compile(&mut self, dispatch: &Dispatch) -> Result<Launch> {
        let all = candidates(dispatch, &self.abilities);
        let class = (self.tunes() && all.len() > 1).then(|| class_of(dispatch, &all));
        let chosen = class.as_ref().and_then(|class| self.tuner.choice(class, &all));
        #[cfg(feature = "faults")]
        let chosen = self.forced_candidate.as_mut().map_or(chosen, |(place, longest)| {
            *longest = all.len().max(*longest);
            Some(all[*place % all.len()])
        });
        let is_open = class.is_some_and(|it| chosen.is_none() && !self.tuner.has_passed_over(&it));
        let mut candidate = chosen.unwrap_or(all[0]);
        if self.is_refused(dispatch, candidate)? {
            candidate = *all.iter().find(|it| it.is_portable()).expect("every list has one");
        }
        let shader = shader_for(dispatch, candidate, &self.abilities)?;
        let pipeline = self.pipelines.get(&self.context, &shader.variant, &shader.writable);
        let is_untried = is_open && candidate == all[0] && is_repeatable(dispatch);
        Ok(Launch { is_untried, ..Launch::new(pipeline, shader) })
    }

    /// A driver may offer a feature, and yet not compile a kernel that uses it. Only natively is that
    /// known at once.
    fn is_refused(&mut self, dispatch: &Dispatch, candidate: Candidate) -> Result<bool> {
        #[cfg(feature = "faults")]
        if self.forced_candidate.is_some() {
            return Ok(false);
        }
        if cfg!(target_arch = "wasm32") || candidate.is_portable() {
            return Ok(false);
        }
        let shader = shader_for(dispatch, candidate, &self.abilities)?;
        let built = self.pipelines.try_get(&self.context, &shader.variant, &shader.writable);
        Ok(built.now_or_never().is_some_and(|it| it.is_none()))
    }

    pub(super) async fn launch(
        &mut self,
        launch: &Launch,
        buffers: &[Binding],
        arguments: &[u32],
    ) -> Result<()> {
        if !self.checks_indices && launch.bindings.contains(&Bound::Flag) {
            self.checks_indices = true;
            let flag = self.queue.flag.clone();
            self.queue.upload(&self.context, &[0; 12], &flag, 0).await?;
        }
        let bound = launch.bindings.iter().map(|&binding| match binding {
            Bound::Buffer(id) => (buffers[id].lease().id, buffers[id].lease().on_gpu()),
            // The pool's ids start at 1.
            Bound::Flag => (0, &self.queue.flag),
        });
        let bindings = {
            let bound: SmallVec<[_; 8]> = bound.collect();
            self.pipelines.bind_group(&self.context, &launch.pipeline, &self.queue.uniforms, &bound)
        };
        let params = launch.params.iter().map(|word| word.resolve(arguments));
        self.queue
            .dispatch(&self.context, &launch.pipeline.raw, bindings, params, launch.grid)
            .await
    }
}
