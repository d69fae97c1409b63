//! Reads modules.json, and runs the modules that follow the pooling.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Device, Result, Tensor,
    formats::{Files, SafeTensors, read_json, stays_inside},
    models::{
        Adapted,
        config::{parse, refusal},
        store::Store,
    },
    nn::{Activation, Layer, LayerNorm, Linear},
};

pub(super) const FILE: &str = "modules.json";
const MAX_MODULES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Transformer,
    Pooling,
    Dense,
    LayerNorm,
    Normalize,
    Dropout,
}

/// An entry of modules.json.
pub(super) struct Module {
    pub kind: Kind,
    folder: String,
}

impl Module {
    /// None if there is no such file.
    pub async fn read_all(files: &dyn Files) -> Result<Option<Vec<Self>>> {
        let Some(listed) = read_json::<Vec<Value>>(files, FILE).await? else { return Ok(None) };
        let refuse = |problem: String| refusal(files, format!("in its {FILE}, {problem}"));
        if listed.len() > MAX_MODULES {
            return Err(refuse(format!("there are more than {MAX_MODULES} modules")));
        }
        listed.iter().map(Self::of).collect::<Result<_, _>>().map(Some).map_err(refuse)
    }

    /// They must start with the transformer and the pooling.
    pub fn check_order(modules: &[Self], files: &dyn Files) -> Result<()> {
        let is_in_place = |(at, module): (usize, &Self)| {
            (module.kind == Kind::Transformer) == (at == 0)
                && (module.kind == Kind::Pooling) == (at == 1)
        };
        if modules.len() >= 2 && modules.iter().enumerate().all(is_in_place) {
            return Ok(());
        }
        let problem =
            format!("in its {FILE}, one Transformer must come first, and one Pooling next");
        Err(refusal(files, problem))
    }

    fn of(entry: &Value) -> Result<Self, String> {
        let [class, folder] = ["type", "path"].map(|key| entry[key].as_str().unwrap_or_default());
        let own_class = class.strip_prefix("sentence_transformers.");
        let kind = match own_class.and_then(|it| it.rsplit('.').next()) {
            Some("Transformer") => Kind::Transformer,
            Some("Pooling") => Kind::Pooling,
            Some("Dense") => Kind::Dense,
            Some("LayerNorm") => Kind::LayerNorm,
            Some("Normalize") => Kind::Normalize,
            Some("Dropout") => Kind::Dropout,
            _ => return Err(format!("the module {class:?} is not supported")),
        };
        let folder = folder.trim_start_matches("./").trim_end_matches('/');
        let is_usable = match kind {
            Kind::Transformer => folder.is_empty() || folder == ".",
            Kind::Normalize | Kind::Dropout => folder.is_empty() || stays_inside(folder),
            _ => stays_inside(folder),
        };
        match is_usable {
            true => Ok(Self { kind, folder: folder.into() }),
            false => Err(format!("the path {folder:?} of {class} is not supported")),
        }
    }

    /// Those in its own folder that are read: its settings, and then its weights.
    pub fn files(&self) -> Vec<String> {
        let count = match self.kind {
            _ if self.folder.is_empty() => 0,
            Kind::Transformer | Kind::Dropout => 0,
            Kind::Pooling | Kind::Normalize => 1,
            Kind::Dense | Kind::LayerNorm => 2,
        };
        let names = ["config.json", "model.safetensors"];
        names[..count].iter().map(|name| format!("{}/{name}", self.folder)).collect()
    }

    fn lacks(files: &dyn Files, file: &str) -> crate::Error {
        refusal(files, format!("it lacks {file}, which {FILE} calls for"))
    }

    pub async fn settings(&self, files: &dyn Files) -> Result<Value> {
        let Some(file) = self.files().into_iter().next() else { return Ok(Value::Null) };
        let json: Value = match read_json(files, &file).await? {
            Some(json) => json,
            None if self.kind == Kind::Normalize => Value::Null,
            None => return Err(Self::lacks(files, &file)),
        };
        let is_elsewhere =
            |key: &&str| json[key].as_str().is_some_and(|it| it != "sentence_embedding");
        match ["module_input_name", "module_output_name"].into_iter().find(is_elsewhere) {
            Some(key) => {
                Err(refusal(files, format!("{key} = {} in {file} is not supported", json[key])))
            }
            None => Ok(json),
        }
    }

    async fn weights(&self, files: &dyn Files, device: &Device) -> Result<Store> {
        let file = &self.files()[1];
        let source = files.open(file).await?.ok_or_else(|| Self::lacks(files, file))?;
        let name = format!("{}/{}", files.name(), self.folder);
        Store::read(&name, SafeTensors::open(source).await?, &Value::Null, device).await
    }
}

#[derive(Deserialize)]
struct DenseConfig {
    out_features: usize,
    bias: Option<bool>,
    activation_function: Option<String>,
    use_residual: Option<bool>,
}

/// The function of one of PyTorch's classes.
pub(super) fn activation_named(class: &str) -> Result<Activation, String> {
    Ok(match class.strip_prefix("torch.").and_then(|it| it.rsplit('.').next()) {
        Some("Tanh") => Activation::Tanh,
        Some("Identity") => Activation::Identity,
        Some("ReLU") => Activation::Relu,
        Some("GELU") => Activation::Gelu,
        Some("SiLU") => Activation::Silu,
        Some("Sigmoid") => Activation::Sigmoid,
        _ => return Err(format!("its activation_function {class:?} is not supported")),
    })
}

pub(super) struct Dense {
    linear: Adapted<Linear>,
    activation: Activation,
    adds_input: bool,
    /// Brings the input to the width of the output, where it is added and they differ.
    projection: Option<Adapted<Linear>>,
}

/// A module that takes the vectors of whole texts.
pub(super) enum Stage {
    Dense(Box<Dense>),
    LayerNorm(LayerNorm),
    Normalize,
}

impl Stage {
    /// `width` is that of its input, and becomes that of its output.
    pub async fn load(
        module: &Module,
        files: &dyn Files,
        width: &mut usize,
        device: &Device,
    ) -> Result<Option<Self>> {
        let (settings, refuse) = (module.settings(files).await?, |it| refusal(files, it));
        Ok(Some(match module.kind {
            Kind::Normalize => Self::Normalize,
            Kind::LayerNorm => {
                let weights = module.weights(files, device).await?;
                Self::LayerNorm(weights.root().at("norm").layer_norm(*width, 1e-5)?)
            }
            Kind::Dense => {
                let config: DenseConfig = parse(&module.files()[0], &settings).map_err(refuse)?;
                let weights = module.weights(files, device).await?;
                let (inputs, outputs) = (*width, config.out_features);
                let linear = |name, bias| weights.root().at(name).linear(inputs, outputs, bias);
                let adds_input = config.use_residual == Some(true);
                *width = outputs;
                Self::Dense(Box::new(Dense {
                    linear: linear("linear", config.bias != Some(false))?,
                    activation: activation_named(
                        config.activation_function.as_deref().unwrap_or("torch.nn.Tanh"),
                    )
                    .map_err(refuse)?,
                    adds_input,
                    projection: (adds_input && inputs != outputs)
                        .then(|| linear("residual", false))
                        .transpose()?,
                }))
            }
            Kind::Transformer | Kind::Pooling | Kind::Dropout => return Ok(None),
        }))
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(dense) => {
                let y = dense.activation.forward(&dense.linear.forward(x)?)?;
                match &dense.projection {
                    Some(projection) => y.add(projection.forward(x)?),
                    None if dense.adds_input => y.add(x),
                    None => Ok(y),
                }
            }
            Self::LayerNorm(norm) => norm.forward(x),
            Self::Normalize => x.normalize(2.0, 1, 1e-12),
        }
    }
}
