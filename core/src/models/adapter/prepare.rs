//! Works out, once for each layer, the tensors that an adapter needs and that its file lacks.

use std::sync::Arc;

use super::{
    Adapter, Change,
    kind::{FACTORS, GAIN, Kind, MAGNITUDE, ROTATIONS, ROWS, TOKENS},
    name_of,
};
use crate::{Result, Tensor, models::weights::Adaptable};

impl Adapter {
    /// `tied_to` is the embedding whose weight a head shares. `is_saved` says that the layer's weight
    /// came with the adapter.
    pub(super) async fn prepare(
        &mut self,
        layer: &Adaptable,
        tied_to: Option<&str>,
        is_saved: bool,
    ) -> Result<()> {
        self.list_tokens(layer, tied_to).await?;
        if !self.changes(layer) {
            return Ok(());
        }
        if self.settings.kind == Kind::Oft {
            return self.keep(layer, ROTATIONS, self.rotations(layer)?).await;
        }
        let mut factors = self.converted_factors(layer)?;
        // PEFT leaves embeddings whole, and a weight that it saved has lost its part already.
        if let Some(start) = self.settings.start.filter(|_| !layer.is_embedding && !is_saved) {
            if tied_to.is_some() {
                return Err(self.refusal(
                    "its init_lora_weights changes the embedding through the tied head; save it \
                     again with save_embedding_layers",
                ));
            }
            let own = factors.map_or_else(|| self.plain_factors(layer), Ok)?;
            factors = Some(self.less_start(start, layer, own).await?);
        }
        for (part, tensor) in FACTORS.into_iter().zip(factors.into_iter().flatten()) {
            self.keep(layer, part, tensor).await?;
        }
        self.work_out_gain(layer).await
    }

    /// Keeps a tensor's values on the host, where they outlive a lost device.
    async fn keep(&mut self, layer: &Adaptable, part: &str, tensor: Tensor) -> Result<()> {
        let bytes = Arc::new(tensor.to_bytes().await?);
        let stored =
            Tensor::from_source(bytes, 0, tensor.shape(), tensor.dtype(), tensor.device())?;
        self.tensors.insert(name_of(&layer.name, part), stored);
        Ok(())
    }

    /// Lists the tokens of a layer's trained rows. A head that is tied has those of its embedding.
    async fn list_tokens(&mut self, layer: &Adaptable, tied_to: Option<&str>) -> Result<()> {
        let rows_of = |name| Some((name, self.tensors.get(&name_of(name, ROWS))?.clone()));
        let Some((owner, rows)) = rows_of(&layer.name).or(tied_to.and_then(rows_of)) else {
            return Ok(());
        };
        let (tokens, count) =
            (self.settings.trained_tokens(owner), layer.shape()[usize::from(layer.is_embedding)]);
        if tokens.is_empty() || tokens.iter().any(|&it| it as usize >= count) {
            let problem = format!("its trainable_token_indices do not fit the {count} of {owner}");
            return Err(self.refusal(problem));
        }
        let ids = tokens.iter().map(|it| it.cast_signed()).collect();
        let ids = Tensor::from_vec(ids, tokens.len(), rows.device())?;
        self.tensors.insert(name_of(&layer.name, ROWS), rows);
        self.keep(layer, TOKENS, ids).await
    }

    /// DoRA gives each row of the changed weight a length of its own.
    async fn work_out_gain(&mut self, layer: &Adaptable) -> Result<()> {
        if let (Some(Change::LowRank(change)), Some(magnitude)) =
            (self.change(layer)?, self.part(layer, MAGNITUDE))
        {
            self.keep(layer, GAIN, magnitude.div(change.row_lengths(&layer.weight)?)?).await?;
        }
        Ok(())
    }
}
