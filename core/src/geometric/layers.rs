//! Layers. Their state-dict names and initialisers are PyTorch Geometric's.

use super::{Aggregation, Edges};
use crate::{
    DType, Device, Result, Tensor,
    nn::{Layer, Linear, Module, Parameter, Sequential, init},
};

/// The graph convolution of Kipf and Welling.
#[derive(Debug, Module)]
pub struct GcnConv {
    /// It has no bias of its own.
    pub lin: Linear,
    /// One for each output.
    pub bias: Option<Parameter>,
}

impl GcnConv {
    /// With a bias.
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        let weight = Parameter::new(init::xavier_uniform(&[outputs, inputs], 1.0, device)?)?;
        let bias = Parameter::new(Tensor::zeros(outputs, DType::F32, device)?)?;
        Ok(Self { lin: Linear { weight, bias: None }, bias: Some(bias) })
    }

    /// From [nodes, inputs] to [nodes, outputs], with a weight for each edge if they are given.
    pub fn forward(&self, x: &Tensor, edges: &Edges, weights: Option<&Tensor>) -> Result<Tensor> {
        let mixed = edges.propagate_normalized(&self.lin.forward(x)?, weights)?;
        self.bias.iter().try_fold(mixed, |mixed, bias| mixed.add(bias.tensor()))
    }
}

/// The set abstraction of PointNet++: a centre takes the maximum of what a network makes of each
/// neighbour's features and offset.
#[derive(Debug, Module)]
pub struct PointConv {
    local_nn: Sequential,
    global_nn: Sequential,
}

impl PointConv {
    /// `local_nn` takes a neighbour's features and then its offset. `global_nn` takes the maximum, and
    /// may be empty. A batch norm in `local_nn` would count padded edges too.
    pub fn new(local_nn: Sequential, global_nn: Sequential) -> Self {
        Self { local_nn, global_nn }
    }

    /// `x` are the features of the points, if they have any. The edges lead from points to centres,
    /// and no loops are added.
    pub fn forward(
        &self,
        x: Option<&Tensor>,
        points: &Tensor,
        centres: &Tensor,
        edges: &Edges,
    ) -> Result<Tensor> {
        let mut inputs = edges.at_sources(points)?.sub(edges.at_targets(centres)?)?;
        if let Some(x) = x {
            inputs = Tensor::cat(&[edges.at_sources(x)?, inputs], 1)?;
        }
        self.global_nn
            .forward(&edges.aggregate(&self.local_nn.forward(&inputs)?, Aggregation::Max)?)
    }
}
