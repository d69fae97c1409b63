//! `If`, `Loop`, `Scan` and `SequenceMap`. The host decides, so branches may differ in shape, and only one runs.

use super::{
    ElementType, Port, Size,
    graph::{Graph, Node},
    known::Known,
    run::Run,
    value::{Value, position},
};
use crate::{Result, Tensor, eval};

/// A loop whose condition never turns false would hang a page.
const MAX_TURNS: i64 = 1 << 20;
/// So many turns make one program.
const TURNS_AT_ONCE: usize = 16;

fn only_number(value: &Value) -> Result<f64> {
    value
        .number()
        .ok_or_else(|| refusal!("it needs one number, and has the shape {:?}", value.shape()))
}

/// The values that a body carries along, and those that it gave at each turn.
struct Turns<'a> {
    body: &'a Graph,
    carried: Vec<Value>,
    gathered: Vec<Vec<Value>>,
    taken: usize,
}

impl<'a> Turns<'a> {
    /// The body's first `skipped` outputs are neither.
    fn new(body: &'a Graph, carried: Vec<Value>, skipped: usize) -> Result<Self> {
        let count = body.outputs.len().checked_sub(carried.len() + skipped);
        let count = count.ok_or_else(|| refusal!("its body has too few outputs"))?;
        Ok(Self { body, carried, gathered: vec![Vec::new(); count], taken: 0 })
    }

    async fn add(&mut self, mut outputs: Vec<Value>) -> Result<()> {
        let new = outputs.split_off(self.carried.len());
        self.gathered.iter_mut().zip(new).for_each(|(all, it)| all.push(it));
        (self.carried, self.taken) = (outputs, self.taken + 1);
        if self.taken.is_multiple_of(TURNS_AT_ONCE) {
            let recent = self.gathered.iter().flat_map(|it| &it[self.taken - TURNS_AT_ONCE..]);
            let values = self.carried.iter().flat_map(Value::items).chain(recent);
            let tensors: Vec<&Tensor> = values.filter_map(Value::as_tensor).collect();
            eval(&tensors).await?;
        }
        Ok(())
    }

    /// `axes` are those along which the turns of each output lie.
    fn finish(mut self, axes: &[i64], run: &Run<'_>) -> Result<Vec<Value>> {
        let ports = &self.body.output_ports[self.body.outputs.len() - self.gathered.len()..];
        for (at, (all, port)) in self.gathered.iter().zip(ports).enumerate() {
            let with_axis = |shape: &[usize], size| {
                let axis = position("axis", axes.get(at).copied().unwrap_or(0), shape.len() + 1)?;
                Result::<_>::Ok(([&shape[..axis], &[size], &shape[axis..]].concat(), axis as i64))
            };
            let Some(first) = all.first() else {
                let port =
                    port.as_ref().ok_or_else(|| refusal!("with no turn, an output has no type"))?;
                let sizes = port
                    .shape
                    .iter()
                    .flatten()
                    .map(|it| if let Size::Fixed(it) = it { *it } else { 0 });
                let (shape, _) = with_axis(&sizes.collect::<Vec<_>>(), 0)?;
                self.carried
                    .push(Value::known(port.element, Known::new(&[0], [])).reshape(&shape)?);
                continue;
            };
            let parts = all.iter().map(|it| it.reshape(&with_axis(it.shape(), 1)?.0));
            let (parts, (_, axis)) =
                (parts.collect::<Result<Vec<_>>>()?, with_axis(first.shape(), 1)?);
            self.carried.push(Value::concat(
                &parts.iter().collect::<Vec<_>>(),
                axis,
                run.context.device,
            )?);
        }
        Ok(self.carried)
    }
}

impl Run<'_> {
    pub async fn branch(&mut self, node: &Node, inputs: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let holds = only_number(inputs[0].as_ref().expect("it is required"))? != 0.0;
        self.graph(node.graph(if holds { "then_branch" } else { "else_branch" }), Vec::new()).await
    }

    pub async fn repeat(&mut self, node: &Node, inputs: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let mut inputs = inputs.into_iter();
        let limit = inputs.next().flatten().map(|it| only_number(&it)).transpose()?;
        let condition = inputs.next().flatten();
        // Without one, ONNX Runtime still heeds the body's.
        let always = || Value::known(ElementType::Bool, Known::new(&[], [1.into()]));
        let mut condition = condition.unwrap_or_else(always);
        let mut turns = Turns::new(node.graph("body"), inputs.flatten().collect(), 1)?;
        for turn in 0..limit.map_or(i64::MAX, |it| it as i64) {
            if only_number(&self.context.fetch(&condition, 1).await?)? == 0.0 {
                break;
            }
            ensure!(turn < MAX_TURNS, "it has not ended after {MAX_TURNS} turns");
            let inputs =
                [Value::int64(&[], [turn]), condition].into_iter().chain(turns.carried.clone());
            let mut outputs = self.graph(turns.body, inputs.collect()).await?;
            condition = outputs.remove(0);
            turns.add(outputs).await?;
        }
        turns.finish(&[], self)
    }

    pub async fn map(&mut self, node: &Node, inputs: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let inputs: Vec<_> = inputs.into_iter().flatten().collect();
        let len = inputs[0].items().len();
        let are_alike = inputs.iter().filter_map(Value::as_sequence).all(|it| it.len() == len);
        ensure!(are_alike, "its sequences differ in length");
        let mut turns = Turns::new(node.graph("body"), Vec::new(), 0)?;
        for turn in 0..len {
            let items =
                inputs.iter().map(|it| it.as_sequence().map_or(it, |all| &all[turn]).clone());
            let outputs = self.graph(turns.body, items.collect()).await?;
            turns.add(outputs).await?;
        }
        let sequence = |(items, port): (Vec<Value>, &Option<Port>)| {
            let element = items.first().map(|it| it.element).or(port.as_ref().map(|it| it.element));
            Value::sequence(
                element.ok_or_else(|| refusal!("with no turn, an output has no type"))?,
                items,
            )
        };
        turns.gathered.into_iter().zip(&turns.body.output_ports).map(sequence).collect()
    }

    pub async fn scan(&mut self, node: &Node, inputs: Vec<Option<Value>>) -> Result<Vec<Value>> {
        let (mut carried, count) =
            (inputs.into_iter().flatten().collect::<Vec<_>>(), node.int("num_scan_inputs", 0));
        ensure!(
            (1..=carried.len() as i64).contains(&count),
            "it cannot scan {count} of its inputs"
        );
        let setting =
            |name, at: usize| node.ints(name).and_then(|it| it.get(at)).copied().unwrap_or(0);
        let mut scanned = Vec::new();
        for (at, value) in carried.split_off(carried.len() - count as usize).into_iter().enumerate()
        {
            let axis = position("axis", setting("scan_input_axes", at), value.shape().len())?;
            scanned.push((
                value.shape()[axis],
                axis,
                setting("scan_input_directions", at) != 0,
                value,
            ));
        }
        let len = scanned[0].0;
        ensure!(scanned.iter().all(|it| it.0 == len), "its scanned inputs differ in length");
        ensure!(len as i64 <= MAX_TURNS, "{len} turns are over {MAX_TURNS}");

        let mut turns = Turns::new(node.graph("body"), carried, 0)?;
        for turn in 0..len {
            let mut inputs = turns.carried.clone();
            for (_, axis, is_reversed, value) in &scanned {
                let (at, shape) = (if *is_reversed { len - 1 - turn } else { turn }, value.shape());
                let rest = [&shape[..*axis], &shape[axis + 1..]].concat();
                inputs.push(value.slice(*axis, at as i64, 1, 1)?.reshape(&rest)?);
            }
            let outputs = self.graph(turns.body, inputs).await?;
            turns.add(outputs).await?;
        }
        let outputs = turns.gathered.iter_mut().enumerate();
        outputs
            .filter(|(at, _)| setting("scan_output_directions", *at) != 0)
            .for_each(|(_, it)| it.reverse());
        turns.finish(node.ints("scan_output_axes").unwrap_or_default(), self)
    }
}
