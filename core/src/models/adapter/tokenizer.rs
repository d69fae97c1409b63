//! The tokenizer of a model with an adapter.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    BoxFuture, ByteSource, Device, Result, Tensor,
    formats::{Files, read_json},
    models::Tokenizer,
};

/// An adapter's files, and the model's where it has none.
pub struct WithAdapter<'a> {
    adapter: &'a dyn Files,
    model: &'a dyn Files,
    /// The model's template file would prevail over that in the adapter's tokenizer_config.json.
    hides_template: bool,
}

impl<'a> WithAdapter<'a> {
    /// From the files of the two.
    pub async fn new(model: &'a dyn Files, adapter: &'a dyn Files) -> Self {
        let config = read_json::<Value>(adapter, "tokenizer_config.json").await.ok().flatten();
        Self {
            adapter,
            model,
            hides_template: config.is_some_and(|it| !it["chat_template"].is_null()),
        }
    }
}

impl Files for WithAdapter<'_> {
    fn name(&self) -> &str {
        self.model.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async move {
            match self.adapter.open(file).await {
                Ok(Some(source)) => Ok(Some(source)),
                _ if self.hides_template && file == "chat_template.jinja" => Ok(None),
                // `with_adapter` warns of a file that cannot be opened.
                _ => self.model.open(file).await,
            }
        })
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        self.model.weights(device)
    }
}

impl Tokenizer {
    /// The tokenizer for a model with an adapter. An adapter that was trained with more tokens or
    /// another chat template has those files in its folder, and they prevail.
    pub async fn load_with_adapter(model: &dyn Files, adapter: &dyn Files) -> Result<Self> {
        Self::load(&WithAdapter::new(model, adapter).await).await
    }
}
