//! Brings the relatives of LoRA into its form: a down matrix of [rank, inputs], and an up matrix of
//! [outputs, rank].

use super::{
    Adapter,
    kind::{ADALORA, Kind, LORA, MISS, SHARED, VERA, factors},
};
use crate::{
    DType, Result, Tensor,
    models::{config::items, weights::Adaptable},
};

impl Adapter {
    /// The two matrices of a layer that has them in its file as they are.
    pub(super) fn plain_factors(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let (rank, _) = self.settings.rank_and_scale(&layer.name);
        self.pair(layer, factors(layer), rank, layer.shape())
    }

    /// Those of a layer that has them in another form. Plain LoRA gives none.
    pub(super) fn converted_factors(&self, layer: &Adaptable) -> Result<Option<[Tensor; 2]>> {
        let settings = &self.settings;
        match settings.kind {
            Kind::AdaLora => self.weighted(layer),
            Kind::Vera => self.shared(layer),
            Kind::Miss => self.folded(layer),
            Kind::Lora if settings.targets_weight(&layer.name) => self.as_stored(layer),
            Kind::Lora if settings.has("use_bdlora") => self.block_diagonal(layer),
            Kind::Lora if self.pools_inputs(layer) => self.pooled(layer),
            _ => return Ok(None),
        }
        .map(Some)
    }

    /// A down and an up matrix whose product has this shape.
    pub(super) fn pair(
        &self,
        layer: &Adaptable,
        [down, up]: [&str; 2],
        rank: usize,
        [outputs, inputs]: [usize; 2],
    ) -> Result<[Tensor; 2]> {
        let by = "r and rank_pattern";
        Ok([
            self.needed(layer, down, &[rank, inputs], by)?,
            self.needed(layer, up, &[outputs, rank], by)?,
        ])
    }

    /// `target_parameters` changes a weight as it is stored, which may be as [inputs, outputs].
    fn as_stored(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], (rank, _)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        if !layer.is_transposed {
            return self.plain_factors(layer);
        }
        let [down, up] = self.pair(layer, LORA, rank, [inputs, outputs])?;
        Ok([up.transpose(0, 1)?, down.transpose(0, 1)?])
    }

    /// BD-LoRA may store only the blocks on a matrix's diagonal, one below the other.
    fn block_diagonal(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], (rank, _)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        let json = &self.settings.json["use_bdlora"];
        let whole = |part: &str, key: &str, [rows, columns]: [usize; 2]| {
            let mut names = items(&json[key]).iter().filter_map(|it| it.as_str());
            let is_in_blocks = names.any(|it| layer.name.contains(it));
            let count = json["nblocks"].as_u64().filter(|_| is_in_blocks).unwrap_or(1) as usize;
            if count == 0 || rows % count != 0 || columns % count != 0 {
                return Err(self.refusal(format!("its nblocks does not divide {}", layer.name)));
            }
            let blocks = self.needed(layer, part, &[rows, columns / count], "r and use_bdlora")?;
            let diagonal = Tensor::eye(count, DType::F32, blocks.device())?;
            let blocks = blocks.reshape([count, rows / count, 1, columns / count])?;
            blocks.mul(diagonal.reshape([count, 1, count, 1])?)?.reshape([rows, columns])
        };
        let [down, up] = factors(layer);
        Ok([
            whole(down, "target_modules_bd_a", [rank, inputs])?,
            whole(up, "target_modules_bd_b", [outputs, rank])?,
        ])
    }

    /// PEFT passes over `use_qalora` unless it trains on GPTQ's layers. Only the shapes tell.
    fn pools_inputs(&self, layer: &Adaptable) -> bool {
        let is_narrow = |down: Tensor| down.shape().last() != Some(&layer.shape()[1]);
        self.settings.has("use_qalora") && self.part(layer, LORA[0]).is_some_and(is_narrow)
    }

    /// QA-LoRA takes the mean of each group of inputs, times the number of groups.
    fn pooled(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], (rank, _)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        let size = self.settings.count("qalora_group_size", 16);
        if size == 0 || inputs % size != 0 {
            let problem = format!("its qalora_group_size does not divide {}", layer.name);
            return Err(self.refusal(problem));
        }
        let groups = inputs / size;
        let [down, up] = self.pair(layer, LORA, rank, [outputs, groups])?;
        let down = down.to_dtype(DType::F32)?.mul(groups as f64 / size as f64)?;
        Ok([down.repeat_interleave(size, 1)?, up])
    }

    /// AdaLoRA gives each component a weight, and drops those that training has pruned.
    fn weighted(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let [down, up, weights] = ADALORA;
        let rank = self.part(layer, weights).map_or(1, |it| it.numel());
        let weights = self.needed(layer, weights, &[rank, 1], "peft_type")?;
        let [down, up] = self.pair(layer, [down, up], rank, layer.shape())?;
        Ok([down.to_dtype(DType::F32)?.mul(weights)?, up])
    }

    /// VeRA scales the rows of a corner of two random matrices.
    fn shared(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], rank) = (layer.shape(), self.settings.rank);
        let scaled = |at: usize, [rows, columns]: [usize; 2]| {
            let fits = |it: &&Tensor| matches!(*it.shape(), [a, b] if a >= rows && b >= columns);
            let matrix = self.tensors.get(SHARED[at]).filter(fits).ok_or_else(|| {
                let advice = "save it again with save_projection";
                self.refusal(format!("it has no {} that fits the model; {advice}", SHARED[at]))
            })?;
            let corner = matrix.to(layer.weight.device())?.narrow(0, 0, rows)?;
            let scales = self.needed(layer, VERA[at], &[rows], "r")?.unsqueeze(1)?;
            corner.narrow(1, 0, columns)?.to_dtype(DType::F32)?.mul(scales)
        };
        Ok([scaled(0, [rank, inputs])?, scaled(1, [outputs, rank])?])
    }

    /// MiSS adds up the inputs that lie `r` apart. Its `mini` form repeats one block for all outputs.
    fn folded(&self, layer: &Adaptable) -> Result<[Tensor; 2]> {
        let ([outputs, inputs], rank) = (layer.shape(), self.settings.rank);
        let is_mini = self.settings.json["init_weights"] == "mini";
        let width = if is_mini { self.settings.count("mini_r", 1).max(1) } else { outputs };
        if rank > inputs || !outputs.is_multiple_of(width) {
            return Err(self.refusal(format!(
                "its r must be at most the {inputs} inputs of {}, and its mini_r must divide the \
                 {outputs} outputs",
                layer.name
            )));
        }
        let block = self.needed(layer, MISS, &[rank, width], "r and mini_r")?;
        let down = Tensor::eye(rank, DType::F32, block.device())?;
        Ok([
            down.repeat([1, inputs.div_ceil(rank)])?.narrow(1, 0, inputs)?,
            block.transpose(0, 1)?.repeat([outputs / width, 1])?,
        ])
    }
}
