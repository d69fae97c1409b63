//! One forward pass, and what its tokens know of each other.

mod mixing;

use std::{fmt, sync::Arc};

use super::{
    Adapted, KvCache, LanguageModel, Rope,
    architecture::Network,
    cache::Plan,
    mixture::ExpertUse,
    pool::{PAGE, Visit},
};
use crate::{
    DType, Device, Error, Result, Tensor,
    autograd::checkpoint,
    nn::{Embedding, Experts, Layer, Routing},
    require,
};

/// Where the tokens before those of a pass are.
enum Past<'a> {
    /// There are none, as in training. It has the keys and values that later blocks will take, by their blocks.
    None(Vec<(usize, [Tensor; 2])>),
    Cache(&'a mut KvCache),
    /// The tensors of a pool.
    Pages(&'a mut KvCache, &'a Visit),
}

/// All that an [`Architecture`](super::Architecture) needs of the tokens' positions and of the tokens
/// before them.
///
/// Several sequences may lie end to end along the dimension of tokens. They then share every
/// product with a weight, and attend apart.
pub struct Pass<'a> {
    past: Past<'a>,
    plan: Arc<Plan>,
    /// They are on the host, so that only the rows of a table that they name are paged in.
    positions: Tensor,
    /// No position is as high.
    reach: usize,
    /// Whether each token's sequence is past the switch of the ropes. Without it, its position says so.
    are_long: Option<Tensor>,
    experts: ExpertUse,
    /// The block that is running, until it has mixed its tokens.
    block: Option<usize>,
    /// The cosines and sines at the positions. Blocks with equal ropes share them.
    rotations: Vec<(Rope, [Tensor; 2])>,
    carried: Option<Tensor>,
    /// In training, where rows of several sequences lie end to end: which tokens of a row are of one, as [rows, 1, count, count].
    packing: Option<Tensor>,
}

impl<'a> Pass<'a> {
    fn of(past: Past<'a>, plan: Arc<Plan>, positions: Tensor, reach: usize) -> Self {
        let (are_long, experts, block, rotations, carried) = Default::default();
        Self {
            past,
            plan,
            positions,
            reach,
            are_long,
            experts,
            block,
            rotations,
            carried,
            packing: None,
        }
    }

    /// For so many tokens of one sequence. Without a cache they are its first.
    pub(super) fn new(
        model: &LanguageModel,
        cache: Option<&'a mut KvCache>,
        count: usize,
    ) -> Result<Self> {
        let (plan, experts) = (model.architecture.plan.clone(), model.expert_use(cache.as_deref()));
        let (first, reach, is_long) = match &cache {
            Some(cache) => (cache.len(), cache.reach(count), cache.is_long()),
            None => (0, count, plan.is_long(count)),
        };
        let positions =
            Tensor::from_vec((first as i32..).take(count).collect(), count, model.device())?;
        let are_long = plan
            .switch
            .map(|_| Tensor::full(count, is_long, DType::Bool, model.device()))
            .transpose()?;
        let past = cache.map_or(Past::None(Vec::new()), Past::Cache);
        Ok(Self { are_long, experts, ..Self::of(past, plan, positions, reach) })
    }

    /// For the step of a lone sequence that is being compiled.
    pub(super) fn traced(cache: &'a mut KvCache, position: Tensor, reach: usize) -> Self {
        let plan = cache.plan.clone();
        Self::of(Past::Cache(cache), plan, position, reach)
    }

    pub(super) fn visiting(pool: &'a mut KvCache, visit: &'a Visit, experts: ExpertUse) -> Self {
        let reach = visit.tables.iter().flatten().next().map_or(0, |it| it.shape()[1] * PAGE);
        let (plan, are_long) = (pool.plan.clone(), visit.are_long.clone());
        Self {
            are_long,
            experts,
            ..Self::of(Past::Pages(pool, visit), plan, visit.positions.clone(), reach)
        }
    }

    /// From tokens [batch, count] to [batch, count, width]. A cache has room for them, and counts
    /// them afterwards. `devices` has one for each block.
    pub(super) fn run(
        mut self,
        network: &dyn Network,
        tokens: &Tensor,
        devices: &[Device],
    ) -> Result<Tensor> {
        let home = self.positions.device().clone();
        let mut x = network.embed(tokens, &mut self)?;
        for (index, device) in devices.iter().enumerate() {
            x = self.through(network, index, &x, device)?;
        }
        if let Past::Cache(cache) = self.past {
            cache.passed(self.positions.numel());
        }
        x.to(&home)
    }

    /// The same for tokens that start their sequences, with so many rows at a time. All go through a block before any goes on, and
    /// the backward pass computes the block again.
    pub(super) fn run_in_parts(
        model: &LanguageModel,
        tokens: &Tensor,
        rows: usize,
    ) -> Result<Tensor> {
        let (network, mut pass) = (&**model.architecture, Self::new(model, None, tokens.size(1)?)?);
        let mut parts = network.embed(tokens, &mut pass)?.split(rows, 0)?;
        let carried = pass.carried.take().map(|it| it.split(rows, 0)).transpose()?;
        let mut pasts: Vec<_> = parts.iter().map(|_| Past::None(Vec::new())).collect();
        for (index, device) in model.block_devices().iter().enumerate() {
            for (at, (x, past)) in parts.iter_mut().zip(&mut pasts).enumerate() {
                pass.carried = carried.as_ref().map(|it| it[at].clone());
                std::mem::swap(&mut pass.past, past);
                [*x] = checkpoint(|| Ok([pass.through(network, index, x, device)?]))?;
                std::mem::swap(&mut pass.past, past);
            }
        }
        Tensor::cat(&parts, 0)?.to(tokens.device())
    }

    /// The same for rows of several sequences, whose tokens have these positions. It gives [1, tokens, width].
    #[cfg(not(target_arch = "wasm32"))]
    pub(super) fn run_packed(
        model: &LanguageModel,
        tokens: &Tensor,
        positions: &Tensor,
    ) -> Result<Tensor> {
        let (count, mut pass) = (tokens.size(1)?, Self::new(model, None, tokens.size(1)?)?);
        let starts = Tensor::arange(count, positions.device())?.sub(positions)?.unsqueeze(1)?;
        pass.packing = Some(starts.unsqueeze(2)?.eq(starts.unsqueeze(3)?)?);
        pass.positions = positions.flatten(0, 1)?;
        pass.are_long = pass.are_long.map(|it| it.repeat(tokens.size(0)?)).transpose()?;
        pass.run(&**model.architecture, &tokens.reshape((1, -1))?, &model.block_devices)
    }

    fn through(
        &mut self,
        network: &dyn Network,
        block: usize,
        x: &Tensor,
        device: &Device,
    ) -> Result<Tensor> {
        (self.block, self.positions) = (Some(block), self.positions.to(device)?);
        self.carried = self.carried.take().map(|it| it.to(device)).transpose()?;
        network.block(block, &x.to(device)?, self)
    }

    /// For each token, its place in its sequence, as i32 of shape \[tokens\].
    pub fn positions(&self) -> Result<Tensor> {
        Ok(self.positions.clone())
    }

    /// Keeps a tensor [batch, tokens, ..] that `embed` has made for the blocks.
    pub fn carry(&mut self, tensor: Tensor) {
        self.carried = Some(tensor);
    }

    /// That tensor, on the device of the block.
    pub fn carried(&self) -> Result<Tensor> {
        self.carried.clone().ok_or_else(|| Error::invalid("carried", "embed has carried no tensor"))
    }

    /// The rows of a table. Where experts are paged by use, only these rows come to the device.
    pub fn look_up(&self, table: &Adapted<Embedding>, tokens: &Tensor) -> Result<Tensor> {
        if self.experts.is_paged { table.forward_by_rows(tokens) } else { table.forward(tokens) }
    }

    /// The weighted sum of each token's experts. If the model does not fit its device, they are
    /// [paged by use](Experts::forward_by_use).
    pub fn mix(&self, experts: &Experts, x: &Tensor, routing: &Routing) -> Result<Tensor> {
        let helper = self.experts.helper.as_ref().filter(|it| it.0 != *x.device());
        match self.experts.is_paged {
            true => experts.forward_by_use(x, routing, helper.map(|it| (&it.0, it.1))),
            false => experts.forward(x, routing),
        }
    }

    /// Turns queries or keys of shape [batch, tokens, heads, head size] by their positions.
    pub fn rotate(&mut self, rope: &Rope, heads: &Tensor) -> Result<Tensor> {
        let is_known =
            |(it, [cos, _]): &(Rope, [Tensor; 2])| it == rope && cos.device() == heads.device();
        let known = self.rotations.iter().position(is_known);
        let at = known.unwrap_or(self.rotations.len());
        if known.is_none() {
            let is_declared = rope.switch().is_none() || rope.switch() == self.plan.switch;
            require!(
                is_declared,
                "rotate",
                "the architecture's rope_switch must be that of its rope"
            );
            let are_long = self.are_long.as_ref().map(|it| it.to(heads.device())).transpose()?;
            self.rotations.push((rope.clone(), rope.at(&self.positions, are_long, self.reach)?));
        }
        let (_, [cos, sin]) = &self.rotations[at];
        let (turned, size) = (2 * cos.size(-1)?, heads.size(-1)?);
        if turned >= size {
            return heads.rope(cos, sin);
        }
        let parts = heads.split_with_sizes(&[turned, size - turned], -1)?;
        Tensor::cat(&[parts[0].rope(cos, sin)?, parts[1].clone()], -1)
    }
}

impl fmt::Debug for Pass<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pass({} tokens)", self.positions.numel())
    }
}
