//! Reads. A small one is a copy in the GPU's queue, and whoever waits for it holds up no other work.

use std::sync::Arc;

use super::{Device, engine::Engine, late::Question, recovery::Work};
use crate::{ErrorKind, Result, executor::Delivery, storage::Shard};

/// A read that has begun. Its owner must keep the shards from being overwritten.
pub(crate) struct Read {
    device: Device,
    shards: Vec<Arc<Shard>>,
    question: Option<Question>,
    /// The bytes of the shards, and then those of the flag. Without it they are read at the end.
    delivery: Option<Delivery>,
}

impl Device {
    pub(crate) async fn start_read(&self, shards: &[Arc<Shard>]) -> Read {
        let (shards, question) = (shards.to_vec(), self.question());
        let (wanted, asked) = (shards.clone(), question.clone());
        let delivery = self.submit(|engine| Box::pin(engine.post(wanted, asked))).await;
        Read { device: self.clone(), shards, question, delivery }
    }

    pub(crate) async fn download(&self, shards: &[Arc<Shard>]) -> Result<Vec<u8>> {
        self.start_read(shards).await.finish().await
    }

    async fn read_in_turn(&self, shards: Vec<Arc<Shard>>) -> Result<Vec<u8>> {
        self.submit(|engine| Box::pin(async move { engine.perform(Work::Read(&shards)).await }))
            .await
    }

    async fn ask_in_turn(&self, question: &Question) -> Result<()> {
        let flag = question.flag.clone();
        let bytes = self.submit(|engine| {
            Box::pin(async move {
                engine.perform(Work::Eval(&[&flag])).await?;
                engine.perform(Work::Read(&flag.evaluated()?.shards)).await
            })
        });
        match bytes.await {
            Ok(bytes) => self.answer(question, &bytes),
            Err(error) if matches!(error.kind(), ErrorKind::Lost(_)) => {
                self.give_up(question, &error)
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Engine {
    async fn post(
        &mut self,
        mut shards: Vec<Arc<Shard>>,
        question: Option<Question>,
    ) -> Option<Delivery> {
        if let Some(question) = question {
            shards.extend_from_slice(&question.flag.value()?.shards);
        }
        let delivery = self.runner.post(&shards).await;
        self.publish_stats();
        delivery.ok()?
    }
}

impl Read {
    /// Whatever goes wrong with a delivery, the read in turn mends it or names it.
    pub async fn finish(self) -> Result<Vec<u8>> {
        let Self { device, shards, question, delivery } = self;
        if let Some(delivery) = delivery
            && let Ok(mut data) = delivery.arrival().await
        {
            let flag = data.split_off(shards.iter().map(|it| it.bytes as usize).sum());
            question.iter().for_each(|it| device.answer(it, &flag));
            return Ok(data);
        }
        if let Some(question) = question {
            device.ask_in_turn(&question).await?;
        }
        device.read_in_turn(shards).await
    }
}
