//! From a dispatch to the pipeline and parameters that run it.

use std::sync::Arc;

use futures::FutureExt;
use smallvec::SmallVec;

use super::{
    Gpu,
    kernels::{Candidate, candidates, shader_for},
    pipelines::Pipeline,
    shader::{Bound, Shader},
    throttle::Piece,
    trial::is_repeatable,
    tuner::{DueTrial, Rhythm, class_of},
};
use crate::{
    Result,
    executor::{Binding, Pace},
    ir::{graph::Word, program::Dispatch},
};

/// A dispatch with all but its buffers and run-time arguments worked out.
pub(super) struct Launch {
    pub pipeline: Arc<Pipeline>,
    pub bindings: Vec<Bound>,
    pub params: Vec<Word>,
    pub whole: Piece,
    /// Present if it was built as the default among several candidates, which nobody had timed.
    trial: Option<DueTrial>,
}

/// One for each dispatch of a program.
#[derive(Default)]
pub(crate) struct Launches {
    pub(super) list: Vec<Launch>,
    /// They are out of date once the GPU's is another.
    pub(super) generation: u64,
    /// No other list of this GPU has it.
    pub(super) id: u64,
    pub(super) runs: u64,
    pub(super) rhythm: Rhythm,
}

impl Launch {
    pub fn new(pipeline: Arc<Pipeline>, shader: Shader, effort: u64) -> Self {
        let Shader { bindings, params, grid, .. } = shader;
        Self { pipeline, bindings, params, whole: Piece { first: 0, grid, effort }, trial: None }
    }

    pub fn is_untried(&self) -> bool {
        self.trial.as_ref().is_some_and(|it| !it.is_done())
    }

    /// Faster and wrong: it leaves out half of the work.
    #[cfg(feature = "faults")]
    pub fn spoilt(self) -> Self {
        Self { whole: Piece { grid: [self.whole.grid[0] / 2, 1], ..self.whole }, ..self }
    }
}

impl Gpu {
    pub(super) fn compile(&mut self, dispatch: &Dispatch) -> Result<Launch> {
        let all = candidates(dispatch, &self.abilities);
        let class = (self.tunes() && all.len() > 1).then(|| class_of(dispatch, &all));
        let chosen = class.as_ref().and_then(|class| self.tuner.choice(class, &all));
        #[cfg(feature = "check")]
        let chosen = self.forced_candidate.as_ref().map(|it| all[it.0 % all.len()]).or(chosen);
        let mut candidate = chosen.unwrap_or(all[0]);
        let mut shader = shader_for(dispatch, candidate, &self.abilities)?;
        if self.is_refused(candidate, &shader) {
            candidate = *all.iter().find(|it| it.is_portable()).expect("every list has one");
            shader = shader_for(dispatch, candidate, &self.abilities)?;
        }
        #[cfg(feature = "check")]
        if let Some((_, taken)) = &mut self.forced_candidate {
            let name = match (shader.variant.kernel.name, candidate) {
                (kernel, Candidate::Plain) => kernel.into(),
                (kernel, _) => format!("{kernel} {candidate:?}"),
            };
            taken.push(super::Taken { name, among: all.len() });
        }
        let pipeline = self.pipelines.get(&self.context, &shader.variant, &shader.writable);
        let is_open = chosen.is_none() && candidate == all[0] && is_repeatable(dispatch);
        let trial = class.filter(|_| is_open).map(|class| self.tuner.trial_of(class));
        Ok(Launch { trial, ..Launch::new(pipeline, shader, dispatch.effort()) })
    }

    /// A driver may offer a feature, and yet not compile a kernel that uses it. Only natively is that
    /// known at once.
    fn is_refused(&mut self, candidate: Candidate, shader: &Shader) -> bool {
        #[cfg(feature = "check")]
        if self.forced_candidate.is_some() {
            return false;
        }
        if cfg!(target_arch = "wasm32") || candidate.is_portable() {
            return false;
        }
        let built = self.pipelines.try_get(&self.context, &shader.variant, &shader.writable);
        built.now_or_never().is_some_and(|it| it.is_err())
    }

    pub(super) async fn launch(
        &mut self,
        launch: &Launch,
        (buffers, arguments): (&[Binding], &[u32]),
        pace: Pace<'_>,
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
        let (mut first, [width, height]) = (0, launch.whole.grid);
        while first < width * height {
            let piece = self.next_piece(launch.whole, first, pace).await?;
            let params = launch.params.iter().map(|word| word.resolve(arguments));
            let pipeline = &launch.pipeline.raw;
            self.queue.dispatch(&self.context, pipeline, bindings.clone(), params, piece).await?;
            first += piece.grid[0] * piece.grid[1];
        }
        Ok(())
    }
}
