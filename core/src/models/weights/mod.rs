//! Makes layers of a checkpoint's tensors.

mod experts;

use std::fmt;

pub use self::experts::ExpertSizes;
use super::{Adapted, multimodal, store::Store};
use crate::{
    Result, Tensor,
    nn::{Embedding, LayerNorm, Linear, Parameter, RmsNorm, TransposedLinear},
};

/// A linear layer or an embedding, by the name that transformers gives it.
pub(super) struct Adaptable {
    pub name: String,
    /// [outputs, inputs]. The inputs of an embedding are its tokens.
    pub weight: Tensor,
    pub is_embedding: bool,
    /// The checkpoint has the weight as [inputs, outputs].
    pub is_transposed: bool,
    /// PEFT reaches a router only by its weight, so a new adapter leaves it out.
    pub is_router: bool,
}

impl Adaptable {
    /// Its outputs and inputs.
    pub fn shape(&self) -> [usize; 2] {
        [0, 1].map(|dim| self.weight.shape()[dim])
    }
}

/// The tensors of a checkpoint whose names start with a prefix, from which an
/// [`Architecture`](super::Architecture) takes its layers. Nothing is read, copied or converted. A
/// tensor that is missing or has another shape is an error that names it.
///
/// The tensors of a block must have `layers`, `h` or `blocks` and then its number in their names.
#[derive(Clone)]
pub struct Weights<'a> {
    store: &'a Store,
    prefix: String,
    /// The prefix in the whole model, of which the checkpoint may lack the first part.
    path: String,
}

impl<'a> Weights<'a> {
    pub(super) fn root(store: &'a Store) -> Self {
        Self { store, prefix: String::new(), path: String::new() }
    }

    /// The tensors under a name or a number.
    #[must_use]
    pub fn at(&self, name: impl fmt::Display) -> Self {
        let [prefix, path] = [&self.prefix, &self.path].map(|it| format!("{it}{name}."));
        Self { store: self.store, prefix, path }
    }

    /// Like [`at`](Self::at), where a checkpoint may have an older name than transformers and adapters now use.
    #[must_use]
    pub fn at_either(&self, name: &str, older: &str) -> Self {
        let (own, prefix) = (self.at(name), self.at(older).prefix);
        if self.store.has_any_under(&prefix) { Self { prefix, ..own } } else { own }
    }

    /// Like [`at`](Self::at), for all but the model's head. A checkpoint that was saved without the
    /// head leaves this name out, and a multimodal one has its language model a level deeper.
    #[must_use]
    pub fn body(&self, name: &str) -> Self {
        if self.store.has_any_under(multimodal::BODY) {
            return self.at(multimodal::BODY.trim_end_matches('.'));
        }
        let body = self.at(name);
        let is_named = self.store.has_any_under(&body.prefix);
        if is_named { body } else { Self { prefix: self.prefix.clone(), ..body } }
    }

    /// Whether there is such a tensor.
    pub fn has(&self, name: &str) -> bool {
        self.store.has(&format!("{}{name}", self.prefix))
    }

    /// Says that the tensors here are of no use, so that they give no warning.
    pub fn pass_over(&self) {
        self.store.pass_over(&self.prefix);
    }

    /// A tensor of floats, for a layer of your own. It is a [constant](Parameter::constant) in the
    /// checkpoint's dtype, unless all weights are being trained. So take its
    /// [`tensor`](Parameter::tensor) anew in each forward pass.
    pub fn parameter(&self, name: &str, shape: &[usize]) -> Result<Parameter> {
        self.store.parameter(&format!("{}{name}", self.prefix), shape)
    }

    /// The layer of `weight`, and of `bias` if it is to have one.
    pub fn linear(&self, inputs: usize, outputs: usize, has_bias: bool) -> Result<Adapted<Linear>> {
        self.linear_of(self.parameter("weight", &[outputs, inputs])?, self.bias(outputs, has_bias)?)
    }

    /// Like [`linear`](Self::linear), for the layer that gives a score to each expert. It is never quantised.
    pub fn router(&self, inputs: usize, experts: usize, has_bias: bool) -> Result<Adapted<Linear>> {
        self.store.layout.borrow_mut().routers.push(format!("{}weight", self.prefix));
        let weight = self.parameter("weight", &[experts, inputs])?;
        let adaptable = Adaptable { is_router: true, ..self.adaptable(&weight, false)? };
        self.adapted(Linear { weight, bias: self.bias(experts, has_bias)? }, adaptable)
    }

    /// A layer whose inputs are [groups, members, size], and whose `weight_by_members` has them as [members, groups, size].
    pub fn linear_by_members(&self, inputs: [usize; 3], outputs: usize) -> Result<Adapted<Linear>> {
        self.store.layout.borrow_mut().is_foreign = true;
        let weight = self.parameter("weight_by_members", &[outputs, inputs.iter().product()])?;
        let in_order = super::adapted::by_groups(&weight.tensor(), inputs)?;
        let adaptable = Adaptable { weight: in_order, ..self.adaptable(&weight, false)? };
        Ok(Adapted {
            regrouped: Some(inputs),
            ..self.adapted(Linear { weight, bias: None }, adaptable)?
        })
    }

    /// Like [`linear`](Self::linear), for a `weight` of [inputs, outputs].
    pub fn transposed_linear(
        &self,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Adapted<TransposedLinear>> {
        self.store.layout.borrow_mut().is_transposed = true;
        let weight = self.parameter("weight", &[inputs, outputs])?;
        let adaptable = self.adaptable(&weight, true)?;
        self.adapted(TransposedLinear { weight, bias: self.bias(outputs, has_bias)? }, adaptable)
    }

    /// The table in `weight`.
    pub fn embedding(&self, count: usize, width: usize) -> Result<Adapted<Embedding>> {
        self.embedding_of(self.parameter("weight", &[count, width])?)
    }

    /// The embedding of the tokens, which is here, and the projection onto them, which is at `head`.
    /// If they are tied, a checkpoint may hold either one. Where it holds both they may differ, so
    /// each is used.
    pub fn embedding_and_head(
        &self,
        head: &Self,
        [vocabulary, width]: [usize; 2],
        is_tied: bool,
    ) -> Result<(Adapted<Embedding>, Adapted<Linear>)> {
        let weight = |own: &Self, other: &Self| {
            let is_borrowed =
                (is_tied || !self.store.needs_head) && !own.has("weight") && other.has("weight");
            if is_borrowed { other } else { own }.parameter("weight", &[vocabulary, width])
        };
        let embedding = self.embedding_of(weight(self, head)?)?;
        let projection = head.linear_of(weight(head, self)?, None)?;
        let mut layout = self.store.layout.borrow_mut();
        (layout.embedding, layout.head, layout.is_tied) = (self.name(), head.name(), is_tied);
        Ok((embedding, projection))
    }

    /// The norm of `weight`.
    pub fn rms_norm(&self, size: usize, eps: f32) -> Result<RmsNorm> {
        Ok(RmsNorm::from_parameter(self.parameter("weight", &[size])?).eps(eps))
    }

    /// The norm of `weight` and `bias`, or of `gamma` and `beta`, as the first BERTs have them.
    pub fn layer_norm(&self, size: usize, eps: f32) -> Result<LayerNorm> {
        let names = if self.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = names.map(|name| self.parameter(name, &[size]));
        Ok(LayerNorm::from_parameters(weight?, Some(bias?)).eps(eps))
    }

    fn name(&self) -> String {
        self.path.trim_end_matches('.').into()
    }

    fn bias(&self, outputs: usize, is_wanted: bool) -> Result<Option<Parameter>> {
        is_wanted.then(|| self.parameter("bias", &[outputs])).transpose()
    }

    fn linear_of(&self, weight: Parameter, bias: Option<Parameter>) -> Result<Adapted<Linear>> {
        let adaptable = self.adaptable(&weight, false)?;
        self.adapted(Linear { weight, bias }, adaptable)
    }

    fn embedding_of(&self, weight: Parameter) -> Result<Adapted<Embedding>> {
        self.store.layout.borrow_mut().tables.push(self.name());
        let adaptable = Adaptable { is_embedding: true, ..self.adaptable(&weight, true)? };
        self.adapted(Embedding::from_parameter(weight), adaptable)
    }

    fn adaptable(&self, weight: &Parameter, is_transposed: bool) -> Result<Adaptable> {
        let weight = if is_transposed { weight.tensor().transpose(0, 1)? } else { weight.tensor() };
        Ok(Adaptable {
            name: self.name(),
            weight,
            is_embedding: false,
            is_transposed,
            is_router: false,
        })
    }

    fn adapted<L>(&self, layer: L, adaptable: Adaptable) -> Result<Adapted<L>> {
        Ok(Adapted { layer, adaptation: self.store.adaptation(adaptable)?, regrouped: None })
    }
}

impl fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weights({:?})", self.prefix)
    }
}
