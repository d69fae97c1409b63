//! ResNet, as timm saves it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, de::IgnoredAny};

use super::store::Store;
use crate::{
    ConvOptions, DType, Device, Error, ErrorKind, PoolOptions, Result, Tensor,
    formats::{Files, read_json},
    nn::{BatchNorm, Conv2d, Layer, Linear, Module, Visitor},
    require,
};

#[derive(Deserialize)]
struct Config {
    architecture: Option<String>,
    pretrained_cfg: Option<Preparation>,
    #[serde(default)]
    model_args: BTreeMap<String, IgnoredAny>,
}

/// What `model_args` may hold: the weights' shapes show these, or they matter only in training.
const HARMLESS: &str =
    "num_classes in_chans drop_rate drop_path_rate drop_block_rate zero_init_last";

#[derive(Deserialize)]
struct Preparation {
    input_size: [usize; 3],
    crop_pct: f64,
    mean: Vec<f32>,
    std: Vec<f32>,
}

/// Such as `resnet18`, `wide_resnet50_2` or `resnext50_32x4d`. Other variants can have weights of the
/// same names, and compute something else.
fn is_plain(architecture: &str) -> bool {
    let rest =
        ["resnet", "wide_resnet", "resnext"].iter().find_map(|it| architecture.strip_prefix(it));
    let (depth, width) = rest.map_or(("", ""), |it| it.split_once('_').unwrap_or((it, "")));
    depth.parse::<u16>().is_ok() && width.chars().all(|it| it.is_ascii_digit() || "xd".contains(it))
}

/// A convolution and its norm, with their names.
struct Unit {
    names: [String; 2],
    conv: Conv2d,
    norm: BatchNorm,
}

struct Block {
    units: Vec<Unit>,
    shortcut: Option<Unit>,
}

impl Unit {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.forward(&self.conv.forward(x)?)
    }
}

impl Block {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let first = self.units[0].forward(x)?;
        let last = self.units[1..].iter().try_fold(first, |it, unit| unit.forward(&it.relu()?))?;
        last.add(self.shortcut.as_ref().map_or_else(|| Ok(x.clone()), |it| it.forward(x))?)?.relu()
    }
}

/// Makes layers in the shapes that the weights have.
struct Builder<'a> {
    weights: &'a BTreeMap<String, Tensor>,
    device: &'a Device,
}

impl Builder<'_> {
    fn shape(&self, layer: &str) -> &[usize] {
        self.weights.get(&format!("{layer}.weight")).map_or(&[], Tensor::shape)
    }

    /// `channels` are those of its input, and become those of its output.
    fn unit(&self, names: [String; 2], channels: &mut usize, stride: usize) -> Result<Unit> {
        let &[outputs, each @ (1..), kernel, _] = self.shape(&names[0]) else {
            return Err(ErrorKind::Model(format!(
                "the weights lack the convolution {}, in 16 or 32 bits",
                names[0]
            ))
            .into());
        };
        let options =
            ConvOptions::default().stride(stride).padding(kernel / 2).groups(*channels / each);
        let conv = Conv2d::new(*channels, outputs, kernel, &options, self.device)?.without_bias();
        *channels = outputs;
        Ok(Unit { names, conv, norm: BatchNorm::new(outputs, self.device)? })
    }

    fn block(&self, name: &str, channels: &mut usize, stride: usize) -> Result<Block> {
        let (count, names) =
            (if self.shape(&format!("{name}.conv3")).is_empty() { 2 } else { 3 }, [0, 1]);
        let names = names.map(|it| format!("{name}.downsample.{it}"));
        let has_shortcut = !self.shape(&names[0]).is_empty();
        let shortcut =
            has_shortcut.then(|| self.unit(names, &mut { *channels }, stride)).transpose()?;
        let unit = |at| {
            let names = ["conv", "bn"].map(|it| format!("{name}.{it}{at}"));
            self.unit(names, channels, if at == count - 1 { stride } else { 1 })
        };
        Ok(Block { units: (1..=count).map(unit).collect::<Result<_>>()?, shortcut })
    }
}

/// An image classifier of the ResNet, Wide ResNet or ResNeXt family. As a [`Layer`] it takes
/// [normalised](Self::normalize) images, and gives logits. Its state dict has timm's names.
pub struct ResNet {
    /// The last layer. Replace it to train on other classes.
    pub fc: Linear,
    stem: Unit,
    blocks: Vec<Block>,
    preparation: Preparation,
}

impl ResNet {
    /// From timm's `config.json` and `model.safetensors`. It starts in evaluation mode.
    pub async fn load(files: &dyn Files, device: &Device) -> Result<Self> {
        let config: Option<Config> = read_json(files, "config.json").await?;
        let config = config.ok_or_else(|| Error::file(files.name(), "it has no config.json"))?;
        let (Some(architecture), Some(preparation)) = (&config.architecture, config.pretrained_cfg)
        else {
            return Err(Error::file(
                files.name(),
                "its config.json is not timm's; export the model to ONNX",
            ));
        };
        let changed =
            config.model_args.keys().find(|key| !HARMLESS.split(' ').any(|it| it == *key));
        if let Some(key) = changed {
            return Err(Error::file(
                files.name(),
                format!("{key} in its model_args is not supported; export it to ONNX"),
            ));
        }
        require!(
            preparation.std.iter().all(|&it| it > 0.0),
            "config.json",
            "its std must be positive"
        );
        require!(
            is_plain(architecture),
            "config.json",
            "{architecture} is not supported; choose a plain ResNet, Wide ResNet or ResNeXt, or export it to ONNX"
        );
        let weights = Store::open(files, &serde_json::Value::Null, device).await?.into_named();
        let builder = Builder { weights: &weights, device };
        let mut channels = builder.shape("conv1").get(1).copied().unwrap_or(1);
        let stem = builder.unit(["conv1".into(), "bn1".into()], &mut channels, 2)?;
        let mut blocks = Vec::new();
        for stage in 1..=4 {
            let names = (0..).map(|at| (format!("layer{stage}.{at}"), at == 0 && stage > 1));
            for (name, halves) in
                names.take_while(|(it, _)| !builder.shape(&format!("{it}.conv1")).is_empty())
            {
                blocks.push(builder.block(&name, &mut channels, 1 + usize::from(halves))?);
            }
        }
        let fc = Linear::new(channels, builder.shape("fc").first().copied().unwrap_or(1), device)?;
        let model = Self { fc, stem, blocks, preparation };
        model.load_state_dict(&weights)?;
        model.eval();
        Ok(model)
    }

    /// The side of the square images that it was trained on.
    pub fn image_size(&self) -> usize {
        self.preparation.input_size[1]
    }

    /// The share of a photo's shorter side that such a square covers.
    pub fn crop_share(&self) -> f64 {
        self.preparation.crop_pct
    }

    /// Prepares images [N, channels, H, W] whose values run from 0 to 1.
    pub fn normalize(&self, images: &Tensor) -> Result<Tensor> {
        require!(
            images.dtype().is_float(),
            "normalize",
            "{images:?} must be floats; divide it by 255"
        );
        let by_channel = |it: &[f32]| Tensor::from_slice(it, [it.len(), 1, 1], images.device());
        let centred = images.to_dtype(DType::F32)?.sub(by_channel(&self.preparation.mean)?)?;
        centred.div(by_channel(&self.preparation.std)?)
    }
}

impl Module for ResNet {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let within = self.blocks.iter().flat_map(|it| it.units.iter().chain(&it.shortcut));
        for unit in [&self.stem].into_iter().chain(within) {
            visitor.child(&unit.names[0], &unit.conv);
            visitor.child(&unit.names[1], &unit.norm);
        }
        visitor.child("fc", &self.fc);
    }
}

impl Layer for ResNet {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x =
            self.stem.forward(x)?.relu()?.max_pool2d(&PoolOptions::new(3).stride(2).padding(1))?;
        let x = self.blocks.iter().try_fold(x, |x, block| block.forward(&x))?;
        self.fc.forward(&x.mean([-2, -1], false)?)
    }
}

impl fmt::Debug for ResNet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResNet").field("blocks", &self.blocks.len()).finish_non_exhaustive()
    }
}
