//! The models of `python/training.py`, with its weights, batches and optimizers.

use coracle::{
    AttentionOptions, ConvOptions, DType, Device, PoolOptions, Result, Tensor,
    nn::*,
    optim::{Adam, AdamW, Optimizer, Schedule, Sgd, clip_grad_norm},
};
use coracle_native::Wait;
use coracle_tests::array::Array;

fn cnn(device: &Device) -> Result<Sequential> {
    let mut layers = Sequential::new();
    for (inputs, outputs) in [(1, 16), (16, 32)] {
        layers = layers
            .then(Conv2d::new(inputs, outputs, 3, &ConvOptions::default().padding(1), device)?)
            .then(BatchNorm::new(outputs, device)?)
            .then_apply(Tensor::relu)
            .then_apply(|x| x.max_pool2d(&PoolOptions::new(2)));
    }
    Ok(layers.then_apply(|x| x.flatten(1, -1)).then(Linear::new(32 * 7 * 7, 10, device)?))
}

#[derive(Module)]
struct Block {
    norm: LayerNorm,
    attention: MultiheadAttention,
    mlp: Sequential,
}

#[derive(Module)]
struct Transformer {
    embedding: Embedding,
    positions: Parameter,
    blocks: Vec<Block>,
    head: Linear,
}

fn transformer(dropout: f64, device: &Device) -> Result<Transformer> {
    let block = |_| {
        let mlp =
            Sequential::new().then(RmsNorm::new(32, device)?).then(Linear::new(32, 64, device)?);
        Ok(Block {
            norm: LayerNorm::new(32, device)?,
            attention: MultiheadAttention::new(32, 4, device)?.dropout(dropout),
            mlp: mlp
                .then_apply(Tensor::gelu)
                .then(Linear::new(64, 32, device)?)
                .then(Dropout::new(dropout)),
        })
    };
    let embedding = Embedding::new(10, 32, device)?;
    Ok(Transformer {
        positions: Parameter::new(Tensor::zeros([12, 32], DType::F32, device)?)?,
        blocks: (0..2).map(block).collect::<Result<_>>()?,
        head: Linear { weight: embedding.weight.clone(), bias: None },
        embedding,
    })
}

impl Layer for Transformer {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let mut x = self.embedding.forward(tokens)? + self.positions.tensor();
        for Block { norm, attention, mlp } in &self.blocks {
            let normed = norm.forward(&x)?;
            x = x + attention.attend(&normed, &normed, &normed, &AttentionOptions::causal())?;
            x = &x + mlp.forward(&x)?;
        }
        self.head.forward(&x)?.mean(1, false)
    }
}

#[derive(Module)]
struct Recurrent {
    embedding: Embedding,
    lstm: Lstm,
    up: ConvTranspose1d,
    norm: GroupNorm,
}

fn recurrent(device: &Device) -> Result<Recurrent> {
    let options = LstmOptions::default().num_layers(2).bidirectional(true).batch_first(true);
    Ok(Recurrent {
        embedding: Embedding::new(10, 8, device)?.padding_idx(0)?,
        lstm: Lstm::new(8, 6, &options, device)?,
        up: ConvTranspose1d::new(12, 10, 3, &ConvOptions::default().stride(2).groups(2), device)?,
        norm: GroupNorm::new(2, 10, device)?,
    })
}

impl Layer for Recurrent {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let x = self.lstm.forward(&self.embedding.forward(tokens)?)?.transpose(1, 2)?;
        self.norm.forward(&self.up.forward(&x)?)?.mean(2, false)
    }
}

pub struct Trainer {
    pub model: Box<dyn Layer>,
    pub optimizer: Optimizer,
    takes_images: bool,
    clips: bool,
    device: Device,
}

impl Trainer {
    pub fn new(name: &str, recipe: &str, device: &Device) -> Result<Self> {
        let model: Box<dyn Layer> = match name {
            "cnn" => Box::new(cnn(device)?),
            "transformer" => Box::new(transformer(0.0, device)?),
            "transformer_with_dropout" => Box::new(transformer(0.2, device)?),
            _ => Box::new(recurrent(device)?),
        };
        for (key, parameter) in model.named_parameters() {
            let shape = parameter.tensor().shape().to_vec();
            let (scale, shift) = match shape[..] {
                [_] if key.ends_with("weight") => (2.0, 1.0),
                [.., width] if width > 1000 => (64.0, 0.0),
                _ => (4.0, 0.0),
            };
            parameter.set(&Array::named(&key, &shape).map(|it| it / scale + shift).on(device)?)?;
        }
        let optimizer = match recipe {
            "adamw" => Optimizer::new(model.parameters(), AdamW::new(1e-3))?,
            "adam" => Optimizer::new(
                model.parameters(),
                Adam::new(1e-2).betas(0.8, 0.9).weight_decay(0.1),
            )?,
            _ => {
                let (matrices, others): (Vec<_>, Vec<_>) =
                    model.parameters().into_iter().partition(|it| it.tensor().ndim() > 1);
                let mut optimizer = Optimizer::new(
                    matrices,
                    Sgd::new(0.1).momentum(0.9).nesterov(true).weight_decay(0.05),
                )?;
                optimizer.add_group(others, Sgd::new(0.3).momentum(0.9).dampening(0.2))?;
                optimizer.with_schedule(Schedule::cosine(20, 0.1).warmup(4))
            }
        };
        Ok(Self {
            model,
            optimizer,
            takes_images: name == "cnn",
            clips: recipe == "sgd",
            device: device.clone(),
        })
    }

    pub fn batch(&self, step: u64) -> Result<[Tensor; 2]> {
        let noise =
            |label: &str, shape: &[usize]| Array::named(&format!("{label}{}", step % 4), shape);
        let classes = |label, shape| {
            noise(label, shape).map(|it| (it + 1.0) * 5.0).tensor(DType::I32, &self.device)
        };
        let inputs = if self.takes_images {
            noise("images", &[16, 1, 28, 28]).on(&self.device)
        } else {
            classes("tokens", &[16, 12])
        };
        Ok([inputs?, classes("labels", &[16])?])
    }

    pub fn loss(&self, step: u64) -> Result<Tensor> {
        let [inputs, labels] = self.batch(step)?;
        self.model.forward(&inputs)?.cross_entropy(&labels)
    }

    /// The loss of each of so many more steps.
    pub fn train(&mut self, steps: usize) -> Result<Vec<f64>> {
        let mut step = || {
            self.optimizer.zero_grad();
            let loss = self.loss(self.optimizer.steps())?;
            loss.backward()?;
            if self.clips {
                clip_grad_norm(&self.model.parameters(), 0.5)?;
            }
            self.optimizer.step().wait()?;
            Ok(loss.item::<f32>().wait()?.into())
        };
        (0..steps).map(|_| step()).collect()
    }
}
