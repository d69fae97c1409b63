//! Copies a template for a whole batch of examples at once. A *batched* node holds each example's elements, one
//! example after another. Nearly every op takes the batch as one more leading dimension.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::{Node, NodeView, Template, node::State};
use crate::{
    base::function::Function,
    ir::graph::{Layout, MAX_ELEMENTS, Op, Routine},
};

fn sized(op: Op, operands: Vec<NodeView>, arguments: &[u32], like: &Node, len: usize) -> Arc<Node> {
    let node = Node::pending(op, operands, arguments, like.dtype.computed(), len);
    if len > MAX_ELEMENTS {
        node.never_store();
    }
    node
}

impl NodeView {
    fn whole(node: Arc<Node>) -> Self {
        Self { layout: Layout::dense(&[node.len]), node }
    }

    /// What this view shows of each example of a batched node.
    pub fn for_each_of(&self, batched: &Arc<Node>, size: usize) -> Self {
        self.with_batch(batched, size, self.node.len)
    }

    /// The same for all examples.
    pub fn repeated(&self, size: usize) -> Self {
        self.with_batch(&self.node, size, 0)
    }

    fn with_batch(&self, node: &Arc<Node>, size: usize, stride: usize) -> Self {
        let mut layout = self.layout.clone();
        layout.shape.insert(0, size);
        layout.strides.insert(0, stride as isize);
        Self { node: node.clone(), layout }
    }

    fn copied(self) -> Self {
        let (op, layout) = (
            Op::Map { function: Function::Identity, lane: self.node.dtype.lane() },
            Layout::dense(&self.layout.shape),
        );
        Self { node: sized(op, vec![self.clone()], &[], &self.node, layout.len()), layout }
    }

    /// With so many dimensions from `first` on as one. It is copied if strides cannot express that.
    fn merged(self, first: usize, count: usize) -> Self {
        let mut shape = self.layout.shape.clone();
        let merged = shape.drain(first..first + count).product();
        shape.insert(first, merged);
        match self.layout.reshape(&shape) {
            Some(layout) => Self { layout, ..self },
            None => Self { layout: Layout::dense(&shape), ..self.copied() },
        }
    }

    /// The sum over its first dimension, if it shows a batch of products that are yet to be computed. It is one product
    /// with a longer depth, so the gradient of a weight is never stored for each example.
    pub fn summed_products(&self) -> Option<Self> {
        let State::Pending { op: op @ Op::Matmul(_), operands, .. } = &*self.node.state() else {
            return None;
        };
        let (size, [left, right]) = (self.layout.shape[0], &operands[..]) else { return None };
        let len = self.node.len / size;
        let is_batch = left.layout.shape.len() == 3
            && left.layout.shape[0] == size
            && self.layout.strides[0] == len as isize;
        // A long sum of f64 needs several products.
        (is_batch && !self.node.dtype.is_computed_f64()).then(|| {
            let left =
                Self { layout: left.layout.permute(&[1, 0, 2]), ..left.clone() }.merged(1, 2);
            let node =
                sized(op.clone(), vec![left, right.clone().merged(0, 2)], &[], &self.node, len);
            let Layout { shape, strides, offset } = &self.layout;
            Self {
                node,
                layout: Layout {
                    shape: shape[1..].into(),
                    strides: strides[1..].into(),
                    offset: *offset,
                },
            }
        })
    }
}

struct Batch {
    size: usize,
    /// By the id of the template's node.
    batched: FxHashMap<u64, Arc<Node>>,
    /// The fills of the holes that all examples share.
    shared: FxHashMap<u64, Arc<Node>>,
}

impl Batch {
    fn lifted(&self, view: &NodeView) -> NodeView {
        match self.batched.get(&view.node.id) {
            Some(batched) => view.for_each_of(batched, self.size),
            None => self.plain(view).repeated(self.size),
        }
    }

    fn plain(&self, view: &NodeView) -> NodeView {
        NodeView {
            node: self.shared.get(&view.node.id).unwrap_or(&view.node).clone(),
            layout: view.layout.clone(),
        }
    }

    /// Likewise, but in a node that has elements of its own for each example.
    fn spread(&self, view: &NodeView) -> NodeView {
        match self.batched.contains_key(&view.node.id) {
            true => self.lifted(view),
            false => view.for_each_of(
                &self.lifted(&NodeView::whole(view.node.clone())).copied().node,
                self.size,
            ),
        }
    }

    /// Those of one op that serves all examples, if there is one.
    fn operands(&self, op: &Op, operands: &[NodeView]) -> Option<Vec<NodeView>> {
        let each =
            |change: &dyn Fn(&NodeView) -> NodeView| Some(operands.iter().map(change).collect());
        match (op, operands) {
            // Examples that share the right operand are more rows of one product.
            (Op::Matmul(_), [left, right])
                if right.layout.shape.len() == 2 && !self.batched.contains_key(&right.node.id) =>
            {
                Some(vec![self.lifted(left).merged(0, 2), self.plain(right)])
            }
            (Op::Update, [window, source]) => Some(vec![self.spread(window), self.lifted(source)]),
            (
                Op::Blank
                | Op::Map { .. }
                | Op::Reduce { .. }
                | Op::Norm { .. }
                | Op::Gather { .. }
                | Op::Matmul(_)
                | Op::Custom(_),
                _,
            ) => each(&|it| self.lifted(it)),
            (Op::Convolve(..), _) => each(&|it| self.lifted(it).merged(0, 2)),
            (Op::Routine(routine), _) => match **routine {
                Routine::Scan { .. } | Routine::Items { .. } => each(&|it| self.spread(it)),
                Routine::Pool { .. } | Routine::Unpool(_) => {
                    each(&|it| self.spread(it).merged(0, 2))
                }
                #[cfg(feature = "geometric")]
                Routine::Geometric(_) => None,
            },
            _ => None,
        }
    }

    /// An op for each example, whose operands lie in their nodes just as in the template.
    fn one_by_one(
        &self,
        node: &Node,
        op: &Op,
        operands: &[NodeView],
        arguments: &[u32],
    ) -> Arc<Node> {
        let place =
            |example: usize, len: usize| Layout { offset: example * len, ..Layout::dense(&[len]) };
        let blank = sized(Op::Blank, Vec::new(), &[], node, self.size * node.len);
        (0..self.size).fold(blank, |all, example| {
            let own = |view: &NodeView| match self.batched.get(&view.node.id) {
                Some(batched) => {
                    let part =
                        NodeView { node: batched.clone(), layout: place(example, view.node.len) };
                    NodeView { layout: view.layout.clone(), ..part.copied() }
                }
                None => self.plain(view),
            };
            let result = Node::pending(
                op.clone(),
                operands.iter().map(own).collect(),
                arguments,
                node.dtype,
                node.len,
            );
            let window = NodeView { node: all, layout: place(example, node.len) };
            sized(
                Op::Update,
                vec![window, NodeView::whole(result)],
                &[],
                node,
                self.size * node.len,
            )
        })
    }
}

impl Template {
    /// What each of `results` shows for `size` examples, with those as its first dimension. A fill is a batched node if it
    /// comes with true.
    pub fn copy_for_batch(
        &self,
        fills: Vec<(Arc<Node>, bool)>,
        size: usize,
        results: &[NodeView],
    ) -> Vec<NodeView> {
        let mut batch = Batch { size, batched: FxHashMap::default(), shared: FxHashMap::default() };
        for (&hole, (fill, is_batched)) in self.holes.iter().zip(fills) {
            if is_batched { &mut batch.batched } else { &mut batch.shared }.insert(hole, fill);
        }
        for node in &self.copied {
            let State::Pending { op, operands, arguments } = &*node.state() else { continue };
            let varies = *op == Op::Blank
                || operands.iter().any(|it| batch.batched.contains_key(&it.node.id));
            let copy = match varies.then(|| batch.operands(op, operands)) {
                Some(Some(operands)) => {
                    sized(op.clone(), operands, arguments, node, size * node.len)
                }
                Some(None) => batch.one_by_one(node, op, operands, arguments),
                None => sized(
                    op.clone(),
                    operands.iter().map(|it| batch.plain(it)).collect(),
                    arguments,
                    node,
                    node.len,
                ),
            };
            copy.stands_alone.store(node.stands_alone.load(Relaxed), Relaxed);
            node.site.get().iter().for_each(|site| _ = copy.site.set(**site));
            if varies { &mut batch.batched } else { &mut batch.shared }.insert(node.id, copy);
        }
        results.iter().map(|it| batch.lifted(it)).collect()
    }
}
