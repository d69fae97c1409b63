//! A mixture of experts: many gated feed-forward layers, of which each token takes a few.

use std::sync::Arc;

use super::{Activation, Layer, Module, Routing, StackedLinear, Visitor};
use crate::{
    Device, Result, Tensor,
    base::require,
    tensor::{gathered::Groups, routed::Choices, scope},
};

/// The two projections that an expert multiplies.
#[derive(Debug)]
pub enum Gates {
    /// The gate, and then the other.
    Apart(StackedLinear, StackedLinear),
    /// One with twice the outputs.
    Joined(StackedLinear),
}

/// How an expert joins them.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Gating {
    /// `activation(gate) * up`. Joined outputs have the gates first.
    Plain(Activation),
    /// That of gpt-oss: `gate * sigmoid(1.702 * gate) * (up + 1)`, with the gate at most 7 and the other within ±7. Joined
    /// outputs take turns.
    Clamped,
}

/// A change of low rank to each expert: `scale * up(down(x))`.
#[derive(Debug)]
pub struct LowRank {
    /// To the rank.
    pub down: StackedLinear,
    /// From the rank.
    pub up: StackedLinear,
    /// The factor.
    pub scale: f64,
}

/// The experts of one layer. Cloning it shares them.
#[derive(Clone, Debug)]
pub struct Experts(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    gates: Gates,
    gating: Gating,
    down: StackedLinear,
    changes: [Option<LowRank>; 2],
}

/// Applies a layer to the rows of the experts at hand.
type Project<'a> = &'a dyn Fn(&StackedLinear, &Tensor) -> Result<Tensor>;

impl Experts {
    /// `down` goes back to the width of the input.
    pub fn new(gates: Gates, gating: Gating, down: StackedLinear) -> Result<Self> {
        Self::changed(gates, gating, down, [None, None])
    }

    /// The same, with changes to the joined outputs of the gates and to those of `down`.
    pub fn changed(
        gates: Gates,
        gating: Gating,
        down: StackedLinear,
        changes: [Option<LowRank>; 2],
    ) -> Result<Self> {
        let [count, width, inner] = down.shape();
        let fits = match &gates {
            Gates::Apart(gate, up) => {
                [gate, up].iter().all(|it| it.shape() == [count, inner, width])
            }
            Gates::Joined(both) => both.shape() == [count, 2 * inner, width],
        };
        require!(
            fits,
            "Experts",
            "the gates must go from {width} to {inner} for each of {count} experts"
        );
        for (change, [outputs, inputs]) in changes.iter().zip([[2 * inner, width], [width, inner]])
        {
            let fits = |LowRank { down, up, .. }: &LowRank| {
                let rank = down.shape()[1];
                (down.shape(), up.shape()) == ([count, rank, inputs], [count, outputs, rank])
            };
            require!(
                change.as_ref().is_none_or(fits),
                "Experts",
                "a change must go from {inputs} to {outputs}"
            );
        }
        Ok(Self(Arc::new(Parts { gates, gating, down, changes })))
    }

    /// The weighted sum of each token's experts, for `x` [.., width]. The routing stays on the device, and nothing is read back.
    pub fn forward(&self, x: &Tensor, routing: &Routing) -> Result<Tensor> {
        self.mix(x, routing, &|rows, index| {
            let groups = Groups::new(index, routing.count)?;
            groups.scatter(
                &self
                    .0
                    .through(&groups.gather(rows)?, &|layer, it| layer.of_groups(&groups, it))?,
            )
        })
    }

    /// The same, for experts that do not all fit the device. When it is evaluated the routing is read back, and only the chosen
    /// experts are brought in. The device keeps those that are chosen most.
    ///
    /// `helper` is another device with the most rows that it takes. It computes an expert that is not resident and has so few.
    /// Experts that are being trained or [compiled](crate::compile) go the usual way, and are paged like any weights.
    pub fn forward_by_use(
        &self,
        x: &Tensor,
        routing: &Routing,
        helper: Option<(&Device, usize)>,
    ) -> Result<Tensor> {
        if scope::is_tracing() || !self.0.layers().all(StackedLinear::is_constant) {
            return self.forward(x, routing);
        }
        self.mix(x, routing, &|rows, index| {
            rows.routed(index, self.0.clone(), helper.map(|it| (it.0.clone(), it.1)))
        })
    }

    /// Whether [`forward`](Self::forward) on the CPU reads the weights where they lie, and needs no copy.
    pub fn is_mapped(&self) -> bool {
        self.0.own_layers().all(StackedLinear::is_mapped)
    }

    /// `each` takes [tokens, width] and [tokens, choices], and gives a row for each choice.
    fn mix(
        &self,
        x: &Tensor,
        routing: &Routing,
        each: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let ([count, width, _], chosen) = (self.0.down.shape(), routing.experts.shape());
        require!(
            routing.count == count && x.shape() == [&chosen[..chosen.len() - 1], &[width]].concat(),
            "Experts",
            "input {:?} and a routing {chosen:?} among {} do not fit {count} experts of width {width}",
            x.shape(),
            routing.count
        );
        if x.numel() == 0 {
            return Ok(x.clone());
        }
        let tokens = x.numel() / width;
        let results = each(&x.reshape([tokens, width])?, &routing.experts.reshape((tokens, -1))?)?;
        results
            .reshape([chosen, &[width]].concat())?
            .mul(routing.weights.unsqueeze(-1)?)?
            .sum(-2, false)
    }
}

impl Parts {
    fn own_layers(&self) -> impl Iterator<Item = &StackedLinear> {
        let (first, second) = match &self.gates {
            Gates::Apart(gate, up) => (gate, Some(up)),
            Gates::Joined(both) => (both, None),
        };
        [first, &self.down].into_iter().chain(second)
    }

    fn layers(&self) -> impl Iterator<Item = &StackedLinear> {
        self.own_layers().chain(self.changes.iter().flatten().flat_map(|it| [&it.down, &it.up]))
    }

    fn through(&self, x: &Tensor, project: Project<'_>) -> Result<Tensor> {
        let change = |which: usize, x: &Tensor| {
            let of = |it: &LowRank| project(&it.up, &project(&it.down, x)?.mul(it.scale)?);
            self.changes[which].as_ref().map(of).transpose()
        };
        let [mut gate, mut up] = match &self.gates {
            Gates::Apart(gate, up) => [project(gate, x)?, project(up, x)?],
            Gates::Joined(both) => self.gating.parted(&project(both, x)?)?,
        };
        if let Some(both) = change(0, x)? {
            let [to_gate, to_up] = self.gating.parted(&both)?;
            (gate, up) = (gate.add(to_gate)?, up.add(to_up)?);
        }
        let inner = self.gating.join(&gate, &up)?;
        let result = project(&self.down, &inner)?;
        change(1, &inner)?.map_or(Ok(result.clone()), |it| result.add(it))
    }
}

impl Gating {
    fn parted(self, both: &Tensor) -> Result<[Tensor; 2]> {
        let pairs = match self {
            Self::Plain(_) => both.unflatten(-1, (2, -1))?,
            Self::Clamped => both.unflatten(-1, (-1, 2))?.transpose(-2, -1)?,
        };
        Ok([pairs.select(-2, 0)?, pairs.select(-2, 1)?])
    }

    fn join(self, gate: &Tensor, up: &Tensor) -> Result<Tensor> {
        const LIMIT: f64 = 7.0;
        match self {
            Self::Plain(activation) => activation.forward(gate)?.mul(up),
            Self::Clamped => {
                let gate = gate.clamp_max(LIMIT)?;
                gate.mul(gate.mul(1.702)?.sigmoid()?)?.mul(up.clamp(-LIMIT, LIMIT)?.add(1)?)
            }
        }
    }
}

impl Choices for Parts {
    fn count(&self) -> usize {
        self.down.shape()[0]
    }

    fn weights(&self, expert: usize) -> Vec<&Tensor> {
        self.layers().filter_map(|it| it.stored_part(expert)).collect()
    }

    fn apply(&self, expert: usize, rows: &Tensor) -> Result<Tensor> {
        self.through(rows, &|layer, it| layer.of_one(expert, it))
    }
}

impl Module for Experts {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        match &self.0.gates {
            Gates::Apart(gate, up) => {
                visitor.child("gate_proj", gate);
                visitor.child("up_proj", up);
            }
            Gates::Joined(both) => visitor.child("gate_up_proj", both),
        }
        visitor.child("down_proj", &self.0.down);
        for (name, change) in ["gate_up_proj", "down_proj"].iter().zip(&self.0.changes) {
            if let Some(LowRank { down, up, .. }) = change {
                visitor.child(&format!("{name}.lora_A"), down);
                visitor.child(&format!("{name}.lora_B"), up);
            }
        }
    }
}
