//! The threads that share a result, as `parts/team.wgsl` describes.

use coracle_shaders::{TEAM_SUBGROUPS, TEAM_TREE};

use super::ShaderBuilder;

#[derive(Clone, Copy)]
pub(super) struct Teams {
    workgroup_size: usize,
    team_size: usize,
    /// Neighbouring threads belong to different teams.
    interleaved: bool,
    by_subgroups: bool,
}

impl Teams {
    pub fn new(workgroup_size: usize, team_size: usize, interleaved: bool) -> Self {
        Self { workgroup_size, team_size, interleaved, by_subgroups: false }
    }

    pub fn alone(workgroup_size: usize) -> Self {
        Self::new(workgroup_size, 1, false)
    }

    pub fn by_subgroups(size: usize) -> Self {
        Self { by_subgroups: true, ..Self::new(size, size, false) }
    }

    pub fn per_group(self) -> usize {
        self.workgroup_size / self.team_size
    }

    /// `over_subgroup` is the body of the function that combines `value` over a subgroup.
    pub fn declare(self, shader: &mut ShaderBuilder, over_subgroup: &str) {
        shader.constant("WORKGROUP_SIZE", self.workgroup_size);
        shader.constant("TEAM_SIZE", self.team_size);
        shader.constant("MEMBER_STEP", if self.interleaved { self.per_group() } else { 1 });
        if !self.by_subgroups {
            return shader.define("team", TEAM_TREE.into());
        }
        // Browsers demand this line, and naga refuses it.
        if cfg!(target_arch = "wasm32") {
            shader.enable("enable subgroups;\n");
        }
        let function =
            format!("fn subgroup_combine(value: Partial) -> Partial {{\n    {over_subgroup}\n}}\n");
        shader.define("team", function + TEAM_SUBGROUPS);
    }
}
